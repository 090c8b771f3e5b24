"""A run that diverges keeps what was good, and can be resumed at a lower rate."""

import numpy as np
import pytest
from processes import ALONE

SAC = "agent=sac", "environment=pendulum", "agent.hidden=[8]", "agent.minibatch=16"
SAC += "agent.warmup_steps=32", "environment.count=2", "agent.unroll=4"


def resume(cli, run, *words, status=0):
    return cli.run(*ALONE, "--resume", run.path, "executor=debug", *words, status=status)


@pytest.mark.slow
@pytest.mark.parametrize("lr", ["1e30", "1e6"])
def test_a_diverged_state_displaces_no_checkpoint(cli, lr):
    run = cli.train(*SAC, "training.steps=64", "checkpoint.keep=1")
    good = run.checkpoint
    state = good.state
    output = resume(cli, run, f"agent.lr={lr}", "training.steps=128", status=1)
    assert "a resume goes on from the last checkpoint" in output
    assert (run.checkpoint.path, run.checkpoint.replay_envs) == (good.path, 2)
    np.testing.assert_equal(run.checkpoint.state, state)
    resume(cli, run, "agent.lr=1e-3")
    assert (run.summary["steps"], run.summary["stop_reason"]) == (128, "steps")
    assert abs(run.checkpoint.state["parameters"]).max() < 10


def test_weights_that_blow_up_in_the_last_update_are_not_saved(cli):
    words = "agent=a2c", "agent.unroll=4", "environment.count=2", "training.steps=8"
    run = cli.train(*words, "agent.lr=1e30", status=1)
    assert "a resume goes on from the start" in run.output
    assert not list(run.path.glob("checkpoints/step-*"))
    resume(cli, run, "agent.lr=1e-3")
    assert abs(run.checkpoint.state["parameters"]).max() < 10
