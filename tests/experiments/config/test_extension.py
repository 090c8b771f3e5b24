"""A finished run that is given more steps goes on learning, or is refused."""

import pytest
from processes import ALONE

SHORT = "agent.unroll=8", "agent.minibatch=16", "agent.hidden=[4]", "environment.count=2"
SHORT += "agent.epochs=1", "training.steps=32", "agent.lr=0.01"


def extend(cli, run, *words, status=0):
    return cli.run(*ALONE, "--resume", run.path, "executor=debug", *words, status=status)


@pytest.mark.slow
def test_a_schedule_that_was_left_to_follow_the_run_is_stretched_each_time(cli):
    run = cli.train(*SHORT, "agent.lr_schedule=linear")
    for steps in (64, 160):
        extend(cli, run, f"training.steps={steps}")
        assert float(run.progress[-1]["train/learning_rate"]) == pytest.approx(0.01 * 16 / steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "steps", "fix"),
    [
        (["agent.schedule_steps=32"], 64, "agent.schedule_steps=32. Raise that"),
        (["agent.schedule_steps=48", "agent.lr_schedule=constant"], 64, "agent.clip at 0"),
        (["agent.lr_schedule=[[0,0.01],[32,0]]"], 64, "Add a later point"),
        ([], "null", "agent.lr_schedule=constant"),
    ],
)
def test_going_on_at_a_rate_of_zero_is_refused_and_nothing_is_lost(cli, settings, steps, fix):
    run = cli.train(*SHORT, *settings)
    before = run.summary, (run.path / "config.yaml").read_text()
    assert fix in extend(cli, run, f"training.steps={steps}", status=1)
    assert (run.summary, (run.path / "config.yaml").read_text()) == before


def test_a_length_that_is_typed_on_a_resume_is_the_users_from_then_on(cli):
    run = cli.train(*SHORT)
    extend(cli, run, "training.steps=48", "agent.schedule_steps=48")
    assert "Raise that" in extend(cli, run, "training.steps=64", status=1)
