"""A run claims its target return only for weights that have earned it themselves."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from processes import ALONE, ENVS, RANKS

from rollcast.learner.trial import Trial

OWN = ENVS.with_name("lapsing.py")
PAYS = f"environment.id={OWN}:Pays", "environment.count=4", "environment.group_size=2"
LAPSING = *PAYS, f"agent={OWN}:Lapsing", "agent.unroll=14", "training.target_return=2"
"""A round has 28 episodes, so the first hundred are reached with the fourth update."""


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1])
def test_weights_that_fail_their_trial_go_on_learning(cli, lag):
    run = cli.train(*LAPSING, f"layout.lag={lag}")
    assert run.summary["stop_reason"] == "target_return"
    assert cli.score(run) == 2
    scores = re.findall(r"the policy scored (\d)", (run.path / "train.log").read_text())
    assert scores[0] == "0"
    assert scores[-1] == "2"
    assert run.summary["steps"] == 56 * run.checkpoint.state["parameters"][0]
    assert run.summary["episodes"] == len(run.episodes)


def test_ranks_reach_one_verdict(shell, cli):
    ranks, alone = shell.train(*LAPSING, launcher=RANKS), cli.train(*LAPSING)
    for key in ("stop_reason", "steps", "weights_sha256"):
        assert ranks.summary[key] == alone.summary[key]


def test_a_failed_trial_at_the_last_step_claims_nothing_and_a_resume_repeats_it(cli):
    run = cli.train(*LAPSING, "training.steps=224")
    assert (run.summary["stop_reason"], run.summary["mean_return"]) == ("steps", 2)
    longer = "training.steps=9999", "training.target_return=2", "executor=debug"
    cli.run(*ALONE, "--resume", run.path, *longer)
    assert run.episodes == cli.train(*LAPSING).episodes


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "reinforce", "dqn"])
def test_a_trial_changes_no_weight_and_counts_no_step(cli, agent):
    words = *PAYS, f"agent={agent}", "agent.unroll=14", "agent.hidden=[4]", "layout.lag=0"
    words += {"ppo": ("agent.minibatch=28",), "dqn": ("agent.warmup_steps=56",)}.get(agent, ())
    tried = cli.train(*words, "training.steps=224", "training.target_return=0")
    plain = cli.train(*words, "training.steps=224")
    assert tried.summary["stop_reason"] == "target_return"
    for key in ("steps", "episodes", "weights_sha256"):
        assert tried.summary[key] == plain.summary[key]


def test_an_episode_that_earlier_weights_began_does_not_count():
    def result(version, *episodes):
        rollout = SimpleNamespace(version=version, reward=np.zeros((10, 1)))
        return SimpleNamespace(group=0, rollout=rollout, stats=SimpleNamespace(episodes=episodes))

    trial = Trial(target=0, version=3, envs=1, usual_length=10)
    assert trial.episodes_in([result(2, [9, 1.0, 5])]) == []
    assert trial.episodes_in([result(3, [2, 2.0, 4], [2, 3.0, 3])]) == [(2, 0, 3.0)]
    assert trial.episodes_in([result(4, [0, 4.0, 12], [0, 5.0, 11])]) == [(0, 0, 5.0)]


def test_a_trial_in_which_no_episode_ends_fails():
    trial = Trial(target=0, version=0, envs=100, usual_length=10)
    verdicts = [trial.verdict([], unroll=10) for _ in range(21)]
    assert verdicts == [None] * 20 + [False]
