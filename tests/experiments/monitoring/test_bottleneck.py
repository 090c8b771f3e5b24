"""A run with one slow stage must name that stage, and advise on it."""

import pytest
from processes import ENVS

from rollcast.experiments.monitoring.bottleneck import diagnose
from rollcast.experiments.monitoring.profile import Profile
from rollcast.learner.reporting import Round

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


@pytest.mark.slow
def test_slow_inference_calls_for_more_actors(cli):
    run = cli.train(*FOUR_SMALL_ROUNDS, f"agent={SLOW}:SlowInference", "layout.actors=1")
    assert_diagnosis(run, "inference", "layout.actors=2")


@pytest.mark.slow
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


@pytest.mark.parametrize("stage", ["environment", "inference"])
def test_a_batched_simulator_is_neither_split_nor_taken_off_its_gpu(stage):
    seconds = {"ranks": {"waiting": 1}, "actors": {stage: 1}}
    layout = {"given_servers": False, "envs": "inline", "actors": 1, "groups": 1, "group_size": 64}
    layout |= {"batched": True, "inference": "cuda:0", "heavy": False}
    assert diagnose({"seconds": seconds, "layout": layout})[:2] == (stage, [])


def profile_of(waits_s, learning_s=0.1):
    """Profile served rounds that take 1 s to collect. A longer wait is for a killed worker."""
    layout = {"lag": 0, "actors": 1, "ranks": 1, "workers": 1, "busy_workers": 1, "groups": 2}
    layout |= {"envs": "server", "given_servers": False, "group_size": 4, "heavy": False}
    profile = Profile(layout | {"products": 1, "learning": "cpu"})
    for wait_s in waits_s:
        if wait_s > 1:
            profile.note_fault()
        rank = {"waiting": wait_s, "learning": learning_s}
        actor = {"waiting for environments": wait_s - 0.3, "served": 0.6, "wire": 0.3}
        actor["waiting for the learner"] = learning_s
        times = [("Rank 0", {"seconds": rank}), ("Actor 0", {"seconds": actor})]
        profile.add(Round({"train/policy_lag": 0}, [], [], times))
    return profile.to_data()


@pytest.mark.parametrize(
    ("waits_s", "learning_s", "lost_s", "stage"),
    [
        ([1] * 5 + [31] + [1] * 5, 0.1, 30, "faults"),
        ([1] * 5 + [5] + [1] * 5, 0.1, 4, "environment"),  # 6 s, against 4 s on the wire
        ([2] * 11, 0.1, 20, "faults"),  # no round shows what is usual
        ([2] * 11, 3, 20, "learning"),
    ],
)
def test_time_lost_to_faults_is_a_stage_of_its_own(waits_s, learning_s, lost_s, stage):
    profile = profile_of(waits_s, learning_s)
    ranks = profile["seconds"]["ranks"]
    assert ranks["faults"] == pytest.approx(lost_s)
    assert sum(ranks.values()) == pytest.approx(sum(waits_s[1:]) + 10 * learning_s)
    assert diagnose(profile).stage == stage


@pytest.mark.slow
def test_an_environment_that_keeps_failing_is_not_blamed_for_being_slow(cli):
    failing = f"environment.id={SLOW}:make_env_that_hangs_and_fails", "layout.lag=0"
    run = cli.train(*FOUR_SMALL_ROUNDS, *failing)
    assert "limited by   faults. Put right what fails" in run.output
    assert f"No episode has ended, after {run.summary['restarts']} restarts" in run.output
