"""`rollcast tune`, on a task where the score is a known function of what is searched."""

import json
import signal

import numpy as np
import pytest
import yaml
from full_disk import files_limited_to
from hypothesis import given
from hypothesis import strategies as st

from rollcast.experiments.config.overrides import parse
from rollcast.experiments.search.space import as_words, split_words

TUNE = "rollcast", "tune"
PAID = """
import os, time, gymnasium as gym, numpy as np
class Paid(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)
    def __init__(self, pay=0.0, pace=0.0, for_action=False):
        if pay < 0:
            raise ValueError("no such pay")
        with open("processes", "a") as file:
            print(os.getpid(), file=file)
        self.pay, self.pace, self.for_action = pay, pace, for_action
    def reset(self, *, seed=None, options=None):
        return np.ones(1, "f4"), {}
    def step(self, action):
        time.sleep(self.pace)
        if self.pay == 1 and self.pace and not os.path.exists("crashed"):
            open("crashed", "w").close()
            os.kill(os.getpid(), 9)
        return np.ones(1, "f4"), float(action if self.for_action else self.pay), True, False, {}
"""
SMALL = (
    *("environment.id=paid.py:Paid", "environment.count=2", "agent.unroll=16", "agent.epochs=1"),
    *("agent.hidden=[4]", "agent.minibatch=32", "training.steps=64", "testing.episodes=2"),
    "run_dir=search",
)


@pytest.fixture(autouse=True)
def paid(tmp_path):
    (tmp_path / "paid.py").write_text(PAID)


def trials_in(terminal, prefix="trial-"):
    trials = json.loads((terminal.folder / "search/search.json").read_text())["trials"]
    return [trial for trial in trials if trial["folder"].startswith(prefix)]


def best_of(terminal):
    return yaml.safe_load((terminal.folder / "search/best.yaml").read_text())


@given(st.sampled_from(["log(1e-5,1e-2)", "uniform(-1,0.5)", "int(1,4)"]), st.integers(0, 2**32))
def test_values_stay_in_their_range_and_read_back(text, seed):
    rng = np.random.default_rng(seed)
    values = split_words([f"key={text}"])[1]["key"]
    low, high = values.values
    value = values.draw(rng)
    for _ in range(20):
        assert low <= value <= high and isinstance(value, int) == text.startswith("int")
        assert parse(as_words({"key": value}))["key"] == pytest.approx(value, rel=1e-5)
        value = values.perturb(value, rng)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("agent.lr=log(0,1)", "two numbers above 0"),
        ("agent.lr=uniform(2,1)", "the lower first"),
        ("agent.epochs=int(1,2.5)", "that are whole"),
        ("agent.minibatch=log(32,512)", "write agent.minibatch=int(a,b)"),
        ("agent.gamma=uniform(0.5,2)", "agent.gamma is 2"),
        ("agent.lrr=1,2", "Did you mean agent.lr?"),
        ("tune.trails=3", "Did you mean tune.trials?"),
        ("seed=1,2", "cannot be searched"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(cli, word, message):
    assert message in cli.run(*TUNE, word, status=1)
    assert not (cli.folder / "runs").exists()


@pytest.mark.slow
def test_it_finds_the_best_survives_failures_and_can_be_extended(cli):
    space = "environment.kwargs.pay=uniform(-0.3,1)"
    cli.run(*TUNE, *SMALL, space, "executor=debug", "tune.trials=12", "tune.best=0")
    first = trials_in(cli)
    assert first[0]["values"] == {} and "failed" in {trial["state"] for trial in first}
    output = cli.run(*TUNE, "--resume", "search", "tune.trials=14", "tune.best=2", "tune.seeds=2")
    trials = trials_in(cli)
    assert trials[:12] == first and len(trials) == 14
    assert len({str(trial["values"]) for trial in trials}) == 14
    checks = trials_in(cli, "check/")
    assert len(checks) == 4 and "fresh seeds" in output
    assert not {x["extra"]["seed"] for x in checks} & {x["extra"]["seed"] for x in trials}
    most = max(trial["values"].get("environment.kwargs.pay", 0) for trial in trials)
    assert best_of(cli)["environment.kwargs.pay"] == pytest.approx(most, rel=1e-5)
    run = cli.train("--config-path", "search/best.yaml")
    assert run.summary["mean_return"] == pytest.approx(most, rel=1e-5)
    assert "cannot change" in cli.run(*TUNE, "--resume", "search", "agent.lr=1", status=1)
    assert "already holds a search" in cli.run(*TUNE, *SMALL, space, status=1)


def test_with_no_ranges_it_searches_the_agents_usual_keys_but_not_those_typed(cli):
    cli.run(*TUNE, *SMALL, "agent.gamma=0.5", "executor=debug", "tune.trials=2", "tune.best=0")
    searched = {key.removeprefix("agent.") for key in trials_in(cli)[1]["values"]}
    assert searched == {"lr", "gae_lambda", "entropy_coef", "clip"}


@pytest.mark.slow
def test_settings_that_fail_on_fresh_seeds_lose_to_those_that_do_not(cli):
    (cli.folder / "shaky.py").write_text(
        "import paid\n"
        "def make(pay=0, seed=0): return paid.Paid(-1 if pay and seed > 100_000 else pay)"
    )
    space = "environment.id=shaky.py:make", "environment.kwargs.pay=uniform(2,3)"
    seed = "seed=0", "environment.kwargs.seed=${seed}"
    sizes = "tune.trials=2", "tune.seeds=2"
    output = cli.run(*TUNE, *SMALL, *space, *seed, "executor=debug", *sizes)
    assert [x["state"] for x in trials_in(cli, "check/trial-1/")] == ["done", "failed"]
    assert "environment.kwargs.pay" not in best_of(cli)
    pay = trials_in(cli)[1]["score"]
    (shaky,) = [line.split() for line in output.splitlines() if "±" in line and "pay=" in line]
    assert shaky[2] == f"{(pay + 0) / 2:.3f}"  # the failure counts as the worst score seen


@pytest.mark.slow
def test_a_search_whose_trials_all_fail_ends_early(cli):
    words = "environment.kwargs.pay=uniform(-2,-1)", "executor=debug"
    assert "The first 5 trials failed" in cli.run(*TUNE, *SMALL, *words, status=1)


@pytest.mark.slow
def test_a_full_disk_stops_a_search_and_fails_no_trial(cli):
    words = "environment.kwargs.pay=uniform(0,1)", "executor=debug", "tune.trials=2", "tune.best=0"
    with files_limited_to(1 << 20):  # which a checkpoint of this network is over
        output = cli.run(*TUNE, *SMALL, *words, "agent.hidden=[256,256]", status=1)
    assert "File too large" in output and "rollcast tune --resume" in output
    cli.run(*TUNE, "--resume", "search")
    assert [trial["state"] for trial in trials_in(cli)] == ["done", "done"]


def test_a_damaged_search_is_named(cli):
    (cli.folder / "search.json").write_bytes(b'{"format": 1, "tune": "\xe9')
    assert "search.json is damaged" in cli.run(*TUNE, "--resume", ".", status=1)


@pytest.mark.slow
def test_a_population_spreads_its_best_members_weights_and_settings(cli):
    population = "tune.method=population", "tune.population=4", "tune.generations=4"
    task = "environment.kwargs.for_action=true", "agent.lr=log(1e-7,1e-1)", "training.steps=1024"
    cli.run(*TUNE, *SMALL, *population, *task, "executor=debug")
    first, last = (trials_in(cli, f"generation-{number}/") for number in (0, 3))
    rates = [sorted(x["values"]["agent.lr"] for x in members) for members in (first, last)]
    assert rates[1][0] > rates[0][0] and set(rates[1]) - set(rates[0])
    assert best_of(cli)["agent.lr"] > 1e-4
    assert [path.name for path in cli.folder.glob("search/generation-*")] == ["generation-3"]
    log = (cli.folder / "search" / last[0]["folder"] / "train.log").read_text()
    assert "resumed      at 768 steps" in log


def test_trials_share_processes_are_pruned_and_come_back_from_a_crash_and_a_stop(shell):
    # Each trial pays more than the one before, which here is worse.
    words = "environment.kwargs={pay:${seed},pace:1e-5}", "tune.direction=minimize", "agent.lr=1,2"
    sizes = "training.steps=20480", "agent.unroll=256", "tune.trials=10", "tune.best=0"
    command = shell.start(*TUNE, *SMALL, *words, *sizes, "seed=0", "executor.cpus=1", "tune.jobs=2")
    command.wait_for("restarting: Its process was killed by signal 9")
    command.wait_for("trial-1 .* done")
    command.send_signal(signal.SIGINT)
    assert "--resume" in command.finish(130)
    (shell.folder / "processes").unlink()
    shell.run(*TUNE, "--resume", "search")
    # One for each job, and an actor for each trial that was interrupted.
    assert len(set((shell.folder / "processes").read_text().split())) <= 4
    states = [trial["state"] for trial in trials_in(shell)]
    assert (states[:3], set(states), len(states)) == (["done"] * 3, {"done", "pruned"}, 10)
    assert "agent.lr" not in best_of(shell)
