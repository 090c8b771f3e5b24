"""Exploration noise for continuous actions."""

import numpy as np
import pytest
from rollouts import agent_for

from rollcast.accel.devices import load_backend
from rollcast.agents import Context
from rollcast.envserver.recipe import Recipe


@pytest.mark.parametrize(("noise", "correlation"), [("gaussian", 0), ("ou", 0.8)])
def test_noise_keeps_its_spread_and_remembers_only_within_an_episode(noise, correlation):
    agent = agent_for(Recipe("Pendulum-v1"), "ddpg", noise=noise, noise_std=0.2, noise_decay=0.2)
    weights = {"parameters": np.zeros(agent.policy_size(), "f4"), "warming_up": np.array([False])}
    policy = agent.policy(load_backend(), weights)
    context = Context(np.random.default_rng(0), None, np.zeros(20_000))
    drawn = []
    for age in (0, 1, 2, 0):
        context.age = np.full(20_000, age)
        drawn.append(policy.act((np.zeros((20_000, 1, 3), "f4"),), context)[1]["action"][:, 0])
    np.testing.assert_allclose(np.std(drawn, axis=1), 0.2, atol=0.004)
    np.testing.assert_allclose(np.diag(np.corrcoef(drawn), 1), [correlation] * 2 + [0], atol=0.03)
