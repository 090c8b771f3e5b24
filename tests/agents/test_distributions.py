"""Sampling from action distributions. test_losses.py checks their gradients."""

import numpy as np
from envs import SPACES
from gymnasium import spaces

from rollcast.agents.fused.distributions import Bernoulli, Categorical, Gaussian


def test_samples_follow_their_distribution_and_land_in_the_space():
    rng = np.random.default_rng(0)
    choice = Categorical(SPACES["discrete"])
    actions = choice.to_action(choice.sample(np.log([[0.1, 0.3, 0.6]] * 20_000), rng))
    shares = [np.mean(actions == action) for action in (-1, 0, 1)]
    np.testing.assert_allclose(shares, [0.1, 0.3, 0.6], atol=0.01)
    bits = Bernoulli(spaces.MultiBinary(2)).sample(np.log([[1 / 3, 9]] * 20_000), rng)
    np.testing.assert_allclose(bits.mean(axis=0), [0.25, 0.9], atol=0.01)
    normal = Gaussian(spaces.Box(-1, 5, (1,)))
    samples = normal.sample(np.array([[3, np.log(2)]] * 20_000), rng)
    np.testing.assert_allclose([samples.mean(), samples.std()], [3, 2], atol=0.04)
    assert normal.to_action(samples).min() == -1
    assert normal.to_action(samples).max() == 5
