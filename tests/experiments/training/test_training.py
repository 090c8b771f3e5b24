"""Whole runs, by the commands that users type."""

import os
import pty
import re
import subprocess
from contextlib import suppress
from itertools import product

import pytest
import yaml
from processes import ENVS, RANKS, Run
from small_runs import RankInProcess
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rollcast.runtime.seeding import stream

SHORT = "training.steps=2048"


def test_the_bare_command_solves_cartpole_and_fills_its_folder(shell, cli):
    output = shell.run("rollcast", "train")
    for label in ("environments", "ranks", "batch", "lag", "devices"):
        assert re.search(rf"^{label} +\S", output, re.M)
    assert re.search(r"steps  return [\d.]+", output) and "\x1b" not in output
    folder = re.search(r"The run is in (runs/default/.+/config-0/replica-0)", output)[1]
    run = Run(shell.folder / folder)
    assert run.summary["mean_return"] >= 475
    assert (run.summary["stop_reason"], run.summary["restarts"]) == ("target_return", 0)
    assert (run.path / "returns.png").read_bytes().startswith(b"\x89PNG")
    assert "Reached the target return" in (run.path / "train.log").read_text()

    events = EventAccumulator(str(run.path)).Reload()
    last = run.progress[-1]
    logged = "loss value_loss policy_gradient_loss entropy_loss approx_kl clip_fraction"
    for name in [*logged.split(), "explained_variance", "samples_per_second", "policy_lag"]:
        event = events.Scalars(f"train/{name}")[-1]
        assert event.value == pytest.approx(float(last[f"train/{name}"]), rel=1e-5)
        assert event.step == int(last["time/total_timesteps"]) == run.summary["steps"]
    assert float(last["train/policy_lag"]) == 1

    moved = run.path.rename(shell.folder / "moved")
    cli.run("rollcast", "test", moved, "--episodes", 23)
    results = Run(moved).read("test-results.json")
    assert results["mean_return"] >= 475
    assert len(results["returns"]) == 23 and results["returns"] == results["lengths"]


def test_two_ranks_learn_continuous_actions_with_shared_normalisers(shell):
    inline = "layout.envs=inline", "layout.actors=1"
    quick = "agent.gamma=0.95", "agent.gae_lambda=0.95", "training.steps=80000"
    run = shell.train("environment=pendulum", *quick, *inline, launcher=RANKS)
    assert run.summary["ranks"] == 2
    assert shell.score(run) > -400  # at random it is about -1200


def test_eight_ranks_start_their_own_servers_and_actors(shell):
    run = shell.train(
        SHORT,
        "agent.target_kl=0.002",
        "layout.envs=server",
        launcher=("mpirun", "-n", 8, "learner"),
    )
    assert (run.summary["ranks"], run.summary["steps"]) == (8, 2048)
    assert 0 < float(run.progress[-1]["train/n_updates"]) < 8 * 20  # they stopped early, together
    episodes = (run.path / "episodes.csv").read_text().splitlines()[1:]
    assert {line.split(",")[-1] for line in episodes} == set("01234567")
    assert run.output.count("The run is in") == 1


def test_the_weights_do_not_depend_on_the_layout_and_a_server_serves_run_after_run(shell, cli):
    same = SHORT, "environment.count=8", "environment.group_size=2"
    servers = [shell.serve("CartPole-v1", "--envs=4", "--workers=1").address for _ in range(2)]
    served = f"environment.servers=[{','.join(servers)}]"
    layouts = [["layout.workers=3"], ["layout.envs=inline", "layout.actors=3"], [served]]
    rank = RankInProcess(shell)
    hashes = {rank.train(*same, *layout).summary["weights_sha256"] for layout in layouts}
    assert len(hashes) == 1
    textbook = cli.train(*same, served, "layout.lag=0")
    assert textbook.summary["weights_sha256"] not in hashes
    assert {float(row["train/policy_lag"]) for row in textbook.progress} == {0}


def test_replay_does_not_depend_on_the_layout_but_does_on_the_seed(shell, cli):
    same = "agent=td3", "environment=pendulum", "training.steps=400", "agent.warmup_steps=200"
    same += "environment.count=4", "environment.group_size=1", "agent.hidden=[16]"
    served = shell.train(*same, "layout.envs=server", "layout.actors=2", launcher=RANKS)
    inline = shell.train(*same, "layout.envs=inline", launcher=RANKS)
    assert served.summary["weights_sha256"] == inline.summary["weights_sha256"]
    first, second = (cli.train(*same, f"seed={seed}").summary for seed in (0, 1))
    assert first["weights_sha256"] != second["weights_sha256"]


def test_no_two_seeds_groups_or_epochs_share_a_stream():
    keys = list(product(range(3), ("act", "reset"), (1, 11), (1, 11), (0, 1)))
    assert len({number for key in keys for number in stream(*key).random(50)}) == 50 * len(keys)


def test_ranks_take_all_that_a_server_offers_and_need_not_know_its_environment(shell, cli):
    server = shell.serve(f"{ENVS}:Constant", "--envs", 6, "--workers", 2)
    launcher = "mpirun", "-n", 2, "learner", f"environment.servers=[{server.address}]"
    run = shell.train("training.episodes=200", "layout.actors=1", launcher=launcher)
    environment = yaml.safe_load((run.path / "config.yaml").read_text())["environment"]
    assert (environment["id"], environment["count"]) == (None, 6)
    assert (run.summary["stop_reason"], run.summary["mean_return"]) == ("episodes", 5)
    first = run.progress[0]
    assert float(first["info/t"]) == pytest.approx((25 * 15 + 6) / 128)
    assert (float(first["final_info/t"]), float(first["rollout/success_rate"])) == (5, 1)

    cli.run("rollcast", "test", run.path)
    assert run.read("test-results.json")["metrics"] == {"is_success": 1, "t": 5}
    server.terminate()
    impatient = "environment.connect_timeout_s=0.5"
    assert "environment.id=ID" in cli.run("rollcast", "test", run.path, impatient, status=1)
    cli.run("rollcast", "test", run.path, f"environment.id={ENVS}:Constant")
    assert "cannot play" in cli.run("rollcast", "test", run.path, "environment=cartpole", status=1)


def test_pong_trains_from_pixels_and_is_tested(shell):
    run = RankInProcess(shell).train("environment=pong", "agent.unroll=8", "training.steps=128")
    assert "stacked 4 deep" in run.output
    assert float(run.progress[-1]["train/approx_kl"]) > 0
    assert -21 <= shell.score(run, episodes=1) <= -15


@pytest.mark.slow
def test_a_tree_of_images_and_categories_trains_and_is_saved_on_a_timer(cli):
    echo = f"environment.id={ENVS}:Echo", "environment.kwargs={observes:tree,takes:discrete}"
    run = cli.train(*echo, "agent.unroll=4", "training.steps=128", "checkpoint.every_s=1e-6")
    kept = sorted(path.name for path in (run.path / "checkpoints").iterdir())
    assert kept == [f"step-{steps:012d}" for steps in (64, 96, 128)]


def test_a_time_limit_ends_a_run(cli):
    summary = cli.train("training={steps:null,target_return:null,seconds:0.3}").summary
    assert summary["stop_reason"] == "seconds" and summary["seconds"] >= 0.3


def test_a_terminal_gets_a_live_bar(shell):
    ours, theirs = pty.openpty()
    environment = shell.environment | {"TERM": "xterm", "COLUMNS": "120"}
    slow = f"agent={ENVS.parent}/slow.py:SlowLearning"  # so that the bar is drawn again
    command = ["rollcast", "train", slow, "training.steps=1280", "executor=debug"]
    screen = b""
    with subprocess.Popen(command, cwd=shell.folder, env=environment, stdout=theirs) as training:
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert training.returncode == 0
    assert re.search(r"━.* return [\d.]+ +[\d,.]+ steps/s +0:00:\d\d left", screen.decode())
