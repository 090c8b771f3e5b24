"""Sweeps, presets of one's own, validation, tasks, tests and reports."""

import csv
import io
import json
import signal
import sys

import pytest
import yaml
from configs import make_config
from processes import ALONE, ENVS, Run, until

from rollcast.experiments.config.overrides import parse, sweep_points
from rollcast.experiments.config.resolve import for_test
from rollcast.experiments.evaluation.evaluator import evaluate
from rollcast.experiments.launch.jobs import list_jobs
from rollcast.experiments.reports.comparison import caveats, compare, find_studies
from rollcast.experiments.reports.tables import as_csv, as_latex
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.errors import RollcastError

QUICK = "training.steps=512", "layout.envs=inline"


def test_a_sweep_is_the_cross_product_and_has_a_limit():
    points = sweep_points(["a=1,2", "b=[1,2],[3]", "c='p,q'", "d=é"])
    assert [parse(words) for words in points][1] == {"a": 1, "b": [3], "c": "p,q", "d": "é"}
    assert len(points) == 4
    with pytest.raises(RollcastError, match="10,000 jobs"):
        sweep_points(["a=range(1000000000000)"])


def test_noop_checks_every_job_and_starts_nothing(shell):
    jobs = "-m", "agent=ppo,dqn", "agent.epochs=2", "environment.id=CartPole-v1,CartPool-v1"
    output = shell.run(*ALONE, *jobs, "num_replicas=2", "executor=noop", status=1)
    counts = map(output.count, ("can start", "no key agent.epochs", "Did you mean CartPole"))
    assert list(counts) == [2, 4, 2] and not (shell.folder / "runs").exists()


def test_a_failed_job_stops_no_other_and_only_it_is_run_again(shell):
    source = "import gymnasium, os\ndef make(needs):\n    os.stat(needs)\n"
    source += "    return gymnasium.make('CartPole-v1')"
    (shell.folder / "my.py").write_text(source)
    jobs = (
        "-m",
        "environment.id=my.py:make",
        "environment.kwargs.needs=later,my.py",
        "num_replicas=2",
        "seed=5",
    )
    output = shell.run(*ALONE, *jobs, "training.steps=1024", "layout.envs=inline", status=1)
    assert "2 failed" in output and "2 done" in output and "FileNotFoundError" in output
    (folder,) = shell.folder.glob("runs/default/*/*")
    done = Run(folder / "config-1/replica-1")
    before = (done.path / "summary.json").stat().st_mtime_ns
    assert yaml.safe_load((done.path / "config.yaml").read_text())["seed"] == 6

    (shell.folder / "later").touch()
    assert shell.run(*ALONE, "--resume", folder, "executor=debug").count("2 done") == 2
    assert (done.path / "summary.json").stat().st_mtime_ns == before
    assert (
        Run(folder / "config-0/replica-1").summary["weights_sha256"]
        == done.summary["weights_sha256"]
    )
    assert shell.run("rollcast", "test", "--episodes=3").count("results are in") == 4
    assert "holds 4 runs" in shell.run("rollcast", "profile", folder, status=1)
    for slip in ("training.steps=9", "executor.nodez=2"):
        assert "error: " in shell.run(*ALONE, "--resume", folder, slip, status=1)
    assert "The curves are in" in shell.run("rollcast", "info")
    rows = json.loads(shell.run("rollcast", "info", "--format=json"))
    assert [(row["runs"], row["steps"]) for row in rows] == [(2, 1024)] * 2 and rows[0][
        "test ci95"
    ] >= 0


def test_a_sweep_that_would_repeat_a_seed_is_refused():
    with pytest.raises(RollcastError, match="same run, with seed 1"):
        list_jobs([("", {"seed": seed, "num_replicas": 2}) for seed in (0, 1)])


def test_ctrl_c_saves_the_running_jobs_and_leaves_the_rest_queued(shell):
    endless = "training.steps=null", "training.target_return=null", "layout.envs=inline"
    command = shell.start(*ALONE, "num_replicas=2", "executor.cpus=999", *endless, "run_dir=sweep")
    until((shell.folder / "sweep/config-0/replica-0/progress.csv").exists)
    assert (
        compare(find_studies([str(shell.folder / "sweep")]), "steps", None)[0]["state"]
        == "1 queued, 1 running"
    )
    command.send_signal(signal.SIGINT)
    assert "1 queued, 1 stopped" in command.finish(130)


def test_a_run_is_repeated_from_its_folder_and_records_its_origin(shell):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    (
        shell.run(*git, "init"),
        shell.run(*git, "commit", "--allow-empty", "--no-gpg-sign", "-m", "Start"),
    )
    first = shell.train("agent=a2c", "seed=4", "agent.lr=0.01", *QUICK)
    (origin,) = first.read("origin.json")["starts"]
    assert origin["git"] == {
        "commit": shell.run("git", "rev-parse", "HEAD").strip(),
        "modified": False,
    }
    assert "gymnasium" in origin["packages"]
    assert (
        shell.train("--config-path", first.path).summary["weights_sha256"]
        == first.summary["weights_sha256"]
    )
    longer = make_config({"config_path": str(first.path), "training.steps": 9000})
    assert (longer.seed, longer.agent.lr, longer.agent.schedule_steps) == (4, 0.01, None)
    assert make_config({"config_path": str(first.path), "agent": "dqn"}).agent.n_step == 20


def test_users_keep_presets_of_their_own(tmp_path):
    files = {
        "environment/heavy.yaml": "\ufeffextends: pendulum\r\nkwargs: {g: 20}\r\n",
        "agent/careful.yml": "extends: sac\nlr: 1e-5\ntau: 0.5",
        "training/short.yaml": "# @package _global_\ntraining: {steps: 7}\nseed: 3",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    typed = "environment=heavy", "agent=careful", "training=short", "testing=all", "agent.tau=0.1"
    config = make_config(parse(typed) | {"config_dir": str(tmp_path)})
    assert (config.environment.id, config.environment.kwargs) == ("Pendulum-v1", {"g": 20})
    assert (config.agent.name, config.agent.lr, config.agent.tau, config.agent.gamma) == (
        "sac",
        1e-5,
        0.1,
        0.98,
    )
    assert (config.training.steps, config.seed, config.testing.tasks) == (7, 3, ["*/test"])
    assert make_config({"agent": str(tmp_path / "agent/careful.yml")}).agent.name == "sac"
    with pytest.raises(RollcastError, match="Did you mean csmith"):
        make_config({"training": "csmth"})


@pytest.mark.parametrize(
    ("group", "shipped"), [("agent", "td3"), ("environment", "acrobot"), ("executor", "debug")]
)
def test_a_users_preset_is_offered_for_a_slip_and_hides_no_shipped_one(tmp_path, group, shipped):
    (tmp_path / group).mkdir()
    (tmp_path / group / f"my_{shipped}.yaml").write_text(f"extends: {shipped}")
    with pytest.raises(RollcastError, match=f"Did you mean my_{shipped}"):
        make_config({group: f"my-{shipped}", "config_dir": str(tmp_path)})
    own = make_config({group: shipped, "config_dir": str(tmp_path)})
    assert own == make_config({group: shipped})


def test_a_users_own_file_keeps_what_it_says_under_a_preset(tmp_path):
    (file := tmp_path / "mine.yaml").write_text(
        "agent: {gamma: 0.5}\ntraining: {steps: 1e5}\nlayout:"
    )
    config = make_config({"config_path": str(file), "agent": "a2c"})
    assert (config.agent.gamma, config.training.steps) == (0.5, 100_000)
    file.write_text("environment: {id: CartPole-v1}\ntraining: {target_return: 7}")
    assert (
        make_config({"config_path": str(file), "environment": "acrobot"}).training.target_return
        != 7
    )
    for text, words in [
        ("seed: 1\nseed: 2", "duplicate key seed"),
        ("7", "mine.yaml"),
        ("[]", "key"),
    ]:
        file.write_text(text)
        with pytest.raises(RollcastError, match=words):
            make_config({"config_path": str(file)})


def test_each_phase_has_its_own_tasks_and_the_best_checkpoint_is_kept(shell):
    tasks = "training.tasks=a/train", "training.validation.tasks=a/validation", "testing=all"
    sizes = (
        "agent.unroll=16",
        "training.steps=512",
        "training.validation.every_steps=256",
        "checkpoint.keep=1",
    )
    run = shell.train(
        f"environment.id={ENVS}:Chores", *tasks, *sizes, "testing.after_training=true"
    )
    assert {length for _, _, length, _ in run.episodes} == {1, 2}
    with (run.path / "validation.csv").open() as file:
        scores = [(float(row["mean_return"]), int(row["steps"])) for row in csv.DictReader(file)]
    folder = RunFolder(run.path)
    assert len(scores) == 2 and folder.checkpoint().counters.steps == max(scores)[1]
    assert json.loads((folder.checkpoint().path / "validation.json").read_text())["lengths"] == [3]

    results, kept = evaluate(folder, {})
    assert (
        kept and results["lengths"] == [4, 9, 6] and results["tasks"][1]["info"]["words"] == "did 9"
    )
    assert results["sets"]["a/test"]["geometric_means"] == {"size_ratio": pytest.approx(6)}
    drawn = {"testing.stochastic": True, "testing.episodes_per_task": 20, "testing.max_tasks": 1}
    results, kept = evaluate(folder, drawn, "512")
    assert (
        not kept and results["lengths"] == [4] * 20 + [6] * 20 and len(set(results["returns"])) > 2
    )
    assert evaluate(folder, drawn, "last")[1]
    with pytest.raises(RollcastError, match=r"Choose from .*512.*best, last"):
        evaluate(folder, {}, "7")
    with pytest.raises(RollcastError, match="Did you mean a/test"):
        evaluate(folder, {"testing.tasks": "a/tset"})

    server = shell.serve(
        f"{ENVS}:Chores", "--kwarg=sets=false", "--envs=2", "--workers=1", "--isolate"
    )
    served = {"environment.servers": server.address, "testing.tasks": [5, 2, 8]}
    assert evaluate(folder, served)[0]["lengths"] == [5, 2, 8]


def test_an_early_best_outlives_the_checkpoints_after_it(shell):
    """The environment pays less at each validation."""
    source = """
import gymnasium as gym, pathlib
class Fading(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        return 0, {}
    def step(self, action):
        validations = pathlib.Path("run/validation.csv").read_bytes().splitlines()
        return 0, -len(validations), True, False, {}
"""
    (shell.folder / "fading.py").write_text(source)
    limits = (
        "agent.unroll=8",
        "training.steps=192",
        "training.validation.every_steps=64",
        "checkpoint.keep=1",
    )
    shell.run(*ALONE, "environment.id=fading.py:Fading", *limits, "executor=debug", "run_dir=run")
    kept = sorted(path.name for path in (shell.folder / "run/checkpoints").iterdir())
    assert kept == ["best-000000000064", "step-000000000192"]


def fake_run(path, seed, lr, curve, workers=1):
    path.mkdir()
    run = RunFolder(path)
    run.write_config(make_config({"seed": seed, "agent.lr": lr, "layout.workers": workers}))
    run.write_result("summary.json", {"stop_reason": "steps" if curve else "error"})
    (path / "train.log").touch()
    rows = [f"{steps},{steps * lr},{value}" for steps, value in curve or [(1, -999)]]
    (path / "progress.csv").write_text(
        "\n".join(["time/total_timesteps,time/time_elapsed,rollout/ep_rew_mean", *rows])
    )


def test_runs_that_differ_in_seed_are_averaged_at_equal_steps_or_seconds(tmp_path):
    fake_run(tmp_path / "a", 0, 1.0, [(0, 0), (100, 10), (200, 99)])
    fake_run(tmp_path / "b", 1, 1.0, [(0, 0), (100, 14)])
    fake_run(tmp_path / "c", 2, 1.0, None)
    fake_run(tmp_path / "d", 0, 0.25, [(0, 0), (200, 40)])
    studies = find_studies([str(tmp_path)])
    both, one = compare(studies, "steps", None)
    assert (
        both["configuration"] == "ppo on CartPole-v1 agent.lr=1.0"
        and both["state"] == "2 done, 1 failed"
    )
    assert (both["steps"], both["return"], one["return"], one["return ci95"]) == (100, 12, 20, None)
    assert both["return ci95"] == pytest.approx(
        12.706 * 2, rel=1e-4
    )  # t of one degree, times the error
    assert [row["return"] for row in compare(studies, "seconds", None)] == [6, 40]

    for name, limit, mean in [("a", None, 60), ("b", 5, 5), ("c", None, 0)]:
        how = {"environment_settings": {"max_episode_steps": limit}, "stochastic": False}
        results = how | {"mean_return": mean, "geometric_means": {}}
        RunFolder(tmp_path / name).write_result("test-results.json", results)
    both, _ = compare(studies, "steps", None)
    assert (both["test"], both["test (max_episode_steps=5)"]) == (60, 5)


def test_a_row_is_named_by_what_is_unusual_and_a_short_run_is_pointed_out(tmp_path):
    for name, lr, workers, end in [("a", 1.0, 1, 10), ("b", 1.0, None, 90), ("c", 0.5, 1, 90)]:
        fake_run(tmp_path / name, 0, lr, [(0, 0), (end, 1)], workers)
    rows = compare(studies := find_studies([str(tmp_path)]), "steps", None)
    labels = [row["configuration"].removeprefix("ppo on CartPole-v1") for row in rows]
    assert labels == ["", " layout.workers=null", " agent.lr=0.5"]
    assert "much further" in caveats(studies, rows, "steps")[0]
    assert "left out" in caveats(studies, compare(studies, "steps", 80), "steps")[0]


@pytest.mark.parametrize("damage", [b"", b"seed: [", b"format: 99", bytes(64), b"\xff\x00x"])
def test_a_damaged_run_is_named_and_hides_no_other(tmp_path, caplog, damage):
    for seed, name in enumerate("ab"):
        fake_run(tmp_path / name, seed, 1.0, [(0, 0), (100, 10 + seed)])
    (tmp_path / "a/config.yaml").write_bytes(damage)
    (row,) = compare(find_studies([str(tmp_path)]), "steps", None)
    assert (row["runs"], row["return"]) == (1, 11) and "a/config.yaml" in caplog.text
    with pytest.raises(RollcastError, match=r"a/config\.yaml"):
        find_studies([str(tmp_path / "a")])


@pytest.mark.parametrize(("written", "saved"), [(",", ";"), ("\n2000,", '\n"2,000",')])
def test_progress_that_a_spreadsheet_has_changed_is_named_once(tmp_path, caplog, written, saved):
    for seed, name in enumerate("ab"):
        fake_run(tmp_path / name, seed, 1.0, [(0, ""), (500, 1), (2000, 10 + seed)])
    table = tmp_path / "a/progress.csv"
    table.write_text(table.read_text().replace(written, saved))
    (row,) = rows = compare(studies := find_studies([str(tmp_path)]), "steps", None)
    assert (row["runs"], row["return"], caveats(studies, rows, "steps")) == (1, 11, [])
    assert caplog.text.count("progress.csv is left out") == 1


def test_replicas_stay_together_when_a_resumed_sweep_ran_them_differently(tmp_path):
    for seed, (lr, workers) in enumerate([(1.0, 1), (1.0, 2), (0.5, 1)]):
        fake_run(tmp_path / f"replica-{seed}", seed, lr, [(0, 0)], workers)
    assert [len(study.runs) for study in find_studies([str(tmp_path)])] == [2, 1]


@pytest.mark.parametrize("typed", [r"A=\${HOME}", r"A=\\\${HOME} \n \${B}"])
def test_a_literal_dollar_and_brace_comes_back_from_a_run(tmp_path, typed):
    config = make_config({"environment.kwargs.line": typed})
    run = RunFolder(tmp_path)
    assert "${HOME}" in config.environment.kwargs["line"]
    run.write_config(config)
    for again in (
        for_test(run, {}),
        make_config({"run_dir": str(tmp_path), "resume": True}),
        make_config({"config_path": str(tmp_path)}),
    ):
        assert again.environment.kwargs == config.environment.kwargs


def test_text_stays_text_in_a_spreadsheet_and_in_latex():
    rows = [{"name": "=1+1 a_b 5% \\input{x}", "return": -2.5, "return ci95": 0.5}]
    assert list(csv.reader(io.StringIO(as_csv(rows))))[1] == ["'" + rows[0]["name"], "-2.5", "0.5"]
    assert r"a\_b 5\% \textbackslash{}input\{x\} & -2.500 $\pm$ 0.500" in as_latex(rows)


SCRIPT = """
import gymnasium as gym, numpy as np
from rollcast.experiments import load_policy, train

class Mirror(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(3, start=1)
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(1, 4))
        return self.shown, {}
    def step(self, action):
        return 1, float(action == self.shown), True, False, {}

first = train("training.steps=64", {"agent": {"unroll": np.int64(8)}}, environment=Mirror)
run = train("training.steps=3000", "agent.lr=0.01", environment=Mirror, seed=1)
assert first.path != run.path and run.summary["steps"] == 3072
print("chose", load_policy(run).predict([1, 2, 3], deterministic=True)[0])
assert train("training.steps=256", "layout.ranks=2").summary["ranks"] == 2
"""


def test_a_script_trains_an_environment_of_its_own(shell):
    assert "chose [1 2 3]" in shell.run(sys.executable, "-c", SCRIPT)
