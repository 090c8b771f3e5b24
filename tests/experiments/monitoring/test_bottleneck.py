"""A run with one slow stage must name that stage, and advise on it."""

import pytest
from processes import ENVS

from rollcast.experiments.monitoring.bottleneck import diagnose

SLOW = ENVS.with_name("slow.py")
FOUR_SMALL_ROUNDS = (
    "environment.count=4",
    "environment.group_size=2",
    "agent.unroll=8",
    "agent.epochs=1",
    "training.steps=128",
)


def assert_diagnosis(run, stage, advice):
    assert f"limited by   {stage}. Try {advice}" in run.output
    diagnosis = diagnose(run.read("profile.json"))
    assert diagnosis.stage == stage
    assert diagnosis.settings == [advice]


def test_a_slow_environment_calls_for_more_workers(shell):
    slow_env = f"environment.id={SLOW}:make_slow_env"
    run = shell.train(*FOUR_SMALL_ROUNDS, slow_env, "layout.workers=1", "layout.actors=1")
    assert_diagnosis(run, "environment", "layout.workers=2")


def test_slow_inference_calls_for_more_actors(cli):
    run = cli.train(*FOUR_SMALL_ROUNDS, f"agent={SLOW}:SlowInference", "layout.actors=1")
    assert_diagnosis(run, "inference", "layout.actors=2")


def test_slow_learning_calls_for_lag(cli):
    run = cli.train(*FOUR_SMALL_ROUNDS, f"agent={SLOW}:SlowLearning", "layout.lag=0")
    assert_diagnosis(run, "learning", "layout.lag=1")


@pytest.mark.parametrize(
    ("layout", "advice"),
    [
        ({"envs": "server"}, "layout.envs=inline"),
        ({"envs": "server", "needs_servers": True}, "environment.group_size=8"),
        ({"envs": "server", "given_servers": True}, "environment.group_size=8"),
        ({"envs": "inline"}, "environment.group_size=8"),
    ],
)
def test_a_slow_wire_calls_for_inline_environments_only_where_they_are_possible(layout, advice):
    seconds = {"ranks": {"waiting": 1}, "actors": {"wire": 1}}
    layout = {"given_servers": False, "groups": 2, "group_size": 4} | layout
    assert diagnose({"seconds": seconds, "layout": layout})[:2] == ("wire", [advice])
