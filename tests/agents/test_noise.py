"""Exploration noise for continuous actions."""

import numpy as np
import pytest

from rollcast.agents import Context
from rollcast.agents.acting.noise import NoiseConfig, exploration_noise


@pytest.mark.parametrize(("noise", "correlation"), [("gaussian", 0), ("ou", 0.8)])
def test_noise_keeps_its_spread_and_remembers_only_within_an_episode(noise, correlation):
    config = NoiseConfig(noise=noise, noise_std=0.5, noise_decay=0.2)
    rng = np.random.default_rng(0)
    context = Context(rng, None, None)
    drawn = []
    for age in (0, 1, 2, 0):
        context.age = np.full(20_000, age)
        drawn.append(exploration_noise(config, (20_000, 1), context, rng)[:, 0])
    np.testing.assert_allclose(np.std(drawn, axis=1), 0.5, atol=0.01)
    np.testing.assert_allclose(np.diag(np.corrcoef(drawn), 1), [correlation] * 2 + [0], atol=0.03)
