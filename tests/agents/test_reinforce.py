"""REINFORCE on endless episodes, and on the classic Pong recipe."""

import numpy as np
import pytest
from configs import make_config
from rollouts import agent_for, alone, collect, play_and_learn

from rollcast.accel.devices import load_backend
from rollcast.agents.bases.registry import make_agent
from rollcast.envserver.local.factory import describe
from rollcast.envserver.recipe import Recipe


def test_reinforce_learns_from_an_episode_that_never_ends():
    endless = Recipe("Pendulum-v1", max_episode_steps=10**6)
    agent = agent_for(endless, "reinforce", gamma=0.5)
    assert play_and_learn(agent, endless)[1]["train/n_updates"] == 0
    assert play_and_learn(agent, endless, steps=250_000)[1]["train/n_updates"] == 1


@pytest.mark.slow
def test_the_classic_pong_policy_is_6400_200_1_on_frame_differences():
    config = make_config({"agent": "reinforce", "environment": "pong"})
    pong = config.environment.recipe
    agent = make_agent(config.agent.model_dump() | {"episodes_per_update": 1}, describe(pong))
    assert [x.shape for x in agent.networks()["policy"].parameters()] == [(200, 6400), (1, 200)]
    learner = agent.learner(alone(envs=1))
    before = learner.state()["parameters"].copy()
    policy = agent.policy(load_backend(), learner.weights())
    (rollout,) = collect(pong, size=1, unroll=1500, policy=policy)
    changed = np.count_nonzero(rollout.frames[0], axis=2)
    assert set(np.unique(rollout.frames[0])) == {-1, 0, 1}
    assert 0 < np.median(changed) < 60
    assert learner.update([rollout], 0)["train/n_updates"] == 1
    assert learner.state().keys() == {"parameters", "optimizer.square", "optimizer.steps"}
    assert (learner.state()["parameters"] != before).any()
