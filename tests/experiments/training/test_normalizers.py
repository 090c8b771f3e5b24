"""Runs on environments that have Gymnasium's normalising wrappers."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from normalized_envs import FILE, OFFSET

from rollcast.experiments import evaluate, load_policy

TINY = "environment.count=4", "agent.hidden=[8]", "agent.unroll=8", "agent.lr=0.01"
WRAPPED = f"environment.id={FILE}:as_cleanrl", *TINY
KEEP = "environment.keep_normalizers=true"


@pytest.mark.slow
def test_a_policy_takes_raw_observations_and_returns_are_the_environments(cli):
    not_twice = "agent.normalize_observations=false", "agent.normalize_rewards=false"
    run = cli.train(*WRAPPED, *not_twice, "agent.gamma=0.5", "training.steps=320")
    assert "in place of NormalizeReward: normalize_rewards=true" in run.output
    cli.run("rollcast", "train", "--resume", run.path, "executor=debug", "training.steps=640")
    assert {episode[1] for episode in run.episodes} == {0, 20, 40}
    assert evaluate(run.path, "testing.episodes=10")["mean_return"] == 40
    levels = OFFSET + np.array([[10], [20]])
    assert load_policy(run.path).predict(levels, deterministic=True)[0].tolist() == [0, 1]


def test_reinforce_needs_no_scale_for_its_rewards(cli):
    run = cli.train(*WRAPPED, "agent=reinforce", "training.steps=32")
    assert {episode[1] for episode in run.episodes} == {0, 20, 40}


def test_a_run_that_kept_the_wrappers_says_so_and_passes_no_weights_to_one_that_does_not(
    cli, caplog
):
    run = cli.train(*WRAPPED, KEEP, "training.steps=32")
    caplog.clear()
    assert evaluate(run.path, "testing.episodes=4")["mean_return"] <= 20  # clipped at 10 a step
    assert "start afresh" in caplog.text
    heir = *WRAPPED, f"init_from={run.path}", "training.steps=32"
    assert KEEP in cli.train(*heir, status=1).output
    cli.train(*heir, KEEP)


def test_an_image_of_floats_is_refused(cli):
    output = cli.train(f"environment.id={FILE}:depth_images", status=1).output
    assert "NormalizeObservation" in output and "for images of float32" in output


@pytest.mark.parametrize("flags", [(), ("--remove-normalizers",)], ids=["kept", "removed"])
def test_a_server_and_a_run_must_agree(shell, cli, flags):
    server = shell.serve(f"{FILE}:both", "--envs=4", "--workers=1", *flags)
    served = f"environment.servers={server.address}", *TINY, "training.steps=32"
    agreeing, other = ((), (KEEP,)) if flags else ((KEEP,), ())
    assert "--remove-normalizers" in cli.train(*served, *other, status=1).output
    run = cli.train(*served, *agreeing)
    assert ({episode[1] for episode in run.episodes} == {0, 20, 40}) == bool(flags)


@pytest.mark.slow
def test_a_run_of_format_1_keeps_the_wrappers_that_it_learned_behind(cli):
    """The run and its returns are from commit 60b8d1b."""
    run = shutil.copytree(Path(__file__).with_name("format-1") / "normalized", cli.folder / "run")
    returns = evaluate(run, "testing.episodes=2")["returns"]
    assert returns == pytest.approx([-106.65380760400198, -85.05988842017622], rel=1e-4)
    output = cli.run("rollcast", "train", "--resume", run, "executor=debug", "training.steps=50")
    assert "were cut" not in output
