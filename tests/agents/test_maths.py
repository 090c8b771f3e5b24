"""Returns, normalisers, features and noise against answers reached another way."""

from types import SimpleNamespace

import numpy as np
import pytest
from envs import SPACES
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from rollouts import agent_for, alone, play_and_learn, recipe

from rollcast.agents import Context
from rollcast.agents.distributions import Bernoulli, Categorical, Gaussian
from rollcast.agents.features import Features
from rollcast.agents.impala import vtrace
from rollcast.agents.noise import NoiseConfig, exploration_noise
from rollcast.agents.normalizers import Moments, RewardScaler
from rollcast.agents.returns import gae, n_step_returns
from rollcast.learner.collective import SingleRank
from rollcast.proto.description import Description

seeds = st.integers(0, 2**32)
fractions = st.floats(0, 1)


@given(seeds, st.integers(1, 12), fractions, fractions)
def test_gae_equals_its_defining_sum(seed, steps, gamma, lam):
    rng = np.random.default_rng(seed)
    reward, value, next_value = rng.normal(size=(3, steps, 3))
    terminated, truncated = rng.random((2, steps, 3)) < 0.2
    expected = np.zeros((steps, 3))
    for start, env in np.ndindex(steps, 3):
        for t in range(start, steps):
            future = 0 if terminated[t, env] else gamma * next_value[t, env]
            weight = (gamma * lam) ** (t - start)
            expected[start, env] += weight * (reward[t, env] + future - value[t, env])
            if terminated[t, env] or truncated[t, env]:
                break
    ends = {"terminated": terminated, "truncated": truncated}
    found = gae(reward=reward, value=value, next_value=next_value, **ends, gamma=gamma, lam=lam)
    np.testing.assert_allclose(found, expected, atol=1e-9)


@given(seeds, st.sampled_from([1, 2, 6]))
def test_merged_moments_equal_those_of_all_the_samples(seed, groups):
    rounds = np.random.default_rng(seed).normal([1000, -3], [0.1, 5], size=(4, 5, 6, 2))
    moments = Moments(2)
    for samples in rounds:
        moments.merge(samples, groups, SingleRank())
    everything = rounds.reshape(-1, 2)
    np.testing.assert_allclose(moments.table, [[120, 120], everything.mean(0), everything.var(0)])


def test_rewards_are_scaled_by_the_spread_of_returns_that_stop_at_episode_starts():
    scale = RewardScaler(0.5, alone(envs=1))
    ones = np.ones((2, 1))
    for ages in ([0, 1, 2], [2, 0, 1]):
        scaled = scale([SimpleNamespace(group=0, reward=ones, age=np.array(ages)[:, None])])
    np.testing.assert_allclose(scaled, ones / np.std([1, 1.5, 1.75, 1]), rtol=1e-6)


@given(seeds, st.integers(1, 10), fractions, st.integers(1, 6))
def test_n_step_returns_equal_their_defining_sum(seed, steps, gamma, n):
    rng = np.random.default_rng(seed)
    reward, next_value = rng.normal(size=(2, steps, 3))
    terminated, truncated = rng.random((2, steps, 3)) < 0.2
    expected = np.zeros((steps, 3))
    for start, env in np.ndindex(steps, 3):
        for t in range(start, min(steps, start + n)):
            expected[start, env] += gamma ** (t - start) * reward[t, env]
            if terminated[t, env] or truncated[t, env]:
                break
        if not terminated[t, env]:
            expected[start, env] += gamma ** (t + 1 - start) * next_value[t, env]
    ends = {"terminated": terminated, "truncated": truncated}
    found = n_step_returns(reward=reward, next_value=next_value, **ends, gamma=gamma, n=n)
    np.testing.assert_allclose(found, expected, atol=1e-9)


@given(seeds, st.integers(1, 10), fractions, st.floats(0.5, 2), st.floats(0.5, 2))
def test_vtrace_equals_the_papers_sum(seed, steps, gamma, max_rho, max_c):
    rng = np.random.default_rng(seed)
    reward, value, next_value, log_ratio = rng.normal(size=(4, steps, 3))
    terminated, truncated = rng.random((2, steps, 3)) < 0.2
    going_on = ~(terminated | truncated)
    next_value[:-1] = np.where(going_on[:-1], value[1:], next_value[:-1])
    rho = np.minimum(max_rho, np.exp(log_ratio))
    c = np.minimum(max_c, np.exp(log_ratio))
    future = np.where(terminated, 0, next_value)
    targets = value.copy()
    for s, env in np.ndindex(steps, 3):
        for t in range(s, steps):
            delta = rho[t, env] * (reward[t, env] + gamma * future[t, env] - value[t, env])
            targets[s, env] += gamma ** (t - s) * c[s:t, env].prod() * delta
            if not going_on[t, env]:
                break
    future[:-1] = np.where(going_on[:-1], targets[1:], future[:-1])
    found = vtrace(
        reward=reward,
        value=value,
        next_value=next_value,
        terminated=terminated,
        truncated=truncated,
        log_ratio=log_ratio,
        gamma=gamma,
        max_rho=max_rho,
        max_c=max_c,
    )
    np.testing.assert_allclose(found, [targets, rho * (reward + gamma * future - value)], atol=1e-5)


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
    assert (normal.to_action(samples).min(), normal.to_action(samples).max()) == (-1, 5)


def test_features_make_categories_one_hot_and_put_channels_first():
    space = spaces.Tuple([SPACES["image"], SPACES["discrete"], spaces.Box(0, 255, (1,), np.uint8)])
    features = Features(Description("", space, SPACES["discrete"], stack=2))
    images = np.random.default_rng(0).integers(256, size=(1, 2, 40, 38, 3), dtype=np.uint8)
    vector, planes = features((images, np.array([[-1, 1]]), np.array([[[0], [255]]], np.uint8)))
    assert vector.tolist() == [[1, 0, 0, 0, 0, 1, 0, 1]]
    assert [encoder.shape for encoder in features.encoders] == [(8,), (6, 40, 38)]
    np.testing.assert_array_equal(planes[0, 4], images[0, 1, :, :, 1])


def test_rescaling_maps_bounds_to_one_and_leaves_the_unbounded():
    space = spaces.Box(np.array([0, np.finfo("f4").min, 5], "f4"), np.array([0.5, 1, 5], "f4"))
    features = Features(Description("", space, SPACES["discrete"]), rescale=True)
    (vector,) = features((np.array([[[0, -7, 5]], [[0.5, 1, 5]]], "f4"),))
    assert vector.tolist() == [[-1, -7, 5], [1, 1, 5]]


def test_only_the_entry_with_nothing_allowed_is_unmasked():
    described = Description("", SPACES["scalar"], spaces.MultiDiscrete([2, 3]), masked=True)
    mask = Features(described).mask((None, np.array([[[0, 1, 0, 0, 0]]])))
    assert mask.tolist() == [[0, 1, 1, 1, 1]]


def update_once(steps=0, **settings):
    agent = agent_for(recipe("Counter"), unroll=16, minibatch=12, **settings)
    return play_and_learn(agent, recipe("Counter"), steps)[1]


def test_the_kl_limit_stops_a_round_early():
    assert update_once(lr=0.01)["train/n_updates"] == 40
    assert 1 <= update_once(lr=0.01, target_kl=1e-4)["train/n_updates"] < 10


def test_linear_schedules_fall_to_zero():
    linear = {"lr": 0.4, "lr_schedule": "linear", "clip_schedule": "linear", "schedule_steps": 100}
    metrics = update_once(75, **linear)
    assert (metrics["train/learning_rate"], metrics["train/clip_range"]) == (0.1, 0.05)
    assert update_once(150, **linear)["train/learning_rate"] == 0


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
