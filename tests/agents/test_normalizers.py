"""Running statistics, against those of all the samples at once."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rollouts import alone

from rollcast.agents.data.normalizers import Moments, RewardScaler
from rollcast.learner.collective import SingleRank

seeds = st.integers(0, 2**32)


@given(seeds, st.sampled_from([1, 2, 6]))
def test_merged_moments_equal_those_of_all_the_samples(seed, groups):
    rounds = np.random.default_rng(seed).normal([1000, -3], [0.1, 5], size=(4, 5, 6, 2))
    moments = Moments(2)
    for samples in rounds:
        moments.merge(samples, groups, SingleRank())
    everything = rounds.reshape(-1, 2)
    np.testing.assert_allclose(moments.table, [[120, 120], everything.mean(0), everything.var(0)])


def test_rewards_are_scaled_by_the_spread_of_returns_that_stop_at_episode_starts():
    scale = RewardScaler(alone(envs=1))
    ones = np.ones((2, 1))
    for ages in ([0, 1, 2], [2, 0, 1]):
        scaled = scale([SimpleNamespace(group=0, reward=ones, age=np.array(ages)[:, None])], 0.5)
    np.testing.assert_allclose(scaled, ones / np.std([1, 1.5, 1.75, 1]), rtol=1e-6)


@pytest.mark.parametrize(
    "rewards", [[6, 7] * 50, [6e-9, 7e-9] * 50, [1000, 1001] * 50, [0] * 99_998 + [1, 5]]
)
def test_scaled_rewards_keep_their_ratios_and_no_return_passes_ten(rewards):
    reward = np.array(rewards, float)[:, None]
    age = np.zeros((len(reward) + 1, 1))
    scaled = RewardScaler(alone(envs=1))([SimpleNamespace(group=0, reward=reward, age=age)], 0.99)
    np.testing.assert_allclose(scaled, reward * 10 / reward.max(), rtol=1e-6)
