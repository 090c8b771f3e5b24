"""Returns, normalisers, distributions and losses against answers reached another way."""

import numpy as np
import pytest
import torch
from envs import SPACES
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from playing import collect, recipe

from rollcast.accel.backend import load_backend
from rollcast.agents.distributions import distribution_for
from rollcast.agents.features import Features
from rollcast.agents.normalizers import Moments, RewardScaler
from rollcast.agents.ppo import PPO, PPOConfig, ppo_loss
from rollcast.agents.returns import gae
from rollcast.envserver.group import describe
from rollcast.learner.collective import Solo
from rollcast.proto.description import Description

seeds, fractions = st.integers(0, 2**32), st.floats(0, 1)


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
        moments.merge(samples, groups, Solo())
    everything = rounds.reshape(-1, 2)
    np.testing.assert_allclose(moments.table, [[120, 120], everything.mean(0), everything.var(0)])


def test_rewards_are_scaled_by_the_spread_of_returns_that_stop_at_episode_starts():
    scale, ones = RewardScaler(gamma=0.5), np.ones((2, 1))
    scale(ones, np.array([[True], [False]]), 1, Solo())
    scaled = scale(ones, np.array([[False], [True]]), 1, Solo())
    np.testing.assert_allclose(scaled, ones / np.std([1, 1.5, 1.75, 1]), rtol=1e-6)


def torch_distribution(space, params):
    if isinstance(space, spaces.Discrete):
        return torch.distributions.Categorical(logits=params)
    mean, log_std = params.chunk(2, dim=1)
    return torch.distributions.Independent(torch.distributions.Normal(mean, log_std.exp()), 1)


@pytest.mark.parametrize("name", ["discrete", "box"])
def test_the_ppo_loss_and_its_gradients_equal_autograd(name):
    rng, distribution = np.random.default_rng(0), distribution_for(SPACES[name])
    params = rng.normal(0, 0.5, (64, distribution.units + distribution.constants))
    sample = distribution.sample(params, rng)
    scores = distribution.score(params, sample)
    value, advantage, target, drift = rng.normal(size=(4, 64))
    given = {
        "old_log_prob": scores.log_prob + 0.3 * drift,
        "advantage": advantage,
        "target": target,
    }
    loss = ppo_loss(
        scores.log_prob, scores.entropy, value, **given, clip=0.2, value_coef=0.7, entropy_coef=0.1
    )

    t_params, t_value = (torch.tensor(x, requires_grad=True) for x in (params, value))
    old_log_prob, advantage, target = map(torch.tensor, given.values())
    policy = torch_distribution(SPACES[name], t_params)
    ratio = (policy.log_prob(torch.tensor(sample)) - old_log_prob).exp()
    surrogate = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    expected = (-surrogate + 0.7 * (t_value - target) ** 2 - 0.1 * policy.entropy()).mean()
    expected.backward()

    assert 0.2 < loss.metrics["train/clip_fraction"] < 0.8
    assert loss.metrics["train/loss"] == pytest.approx(expected.item())
    d_params = scores.backward(loss.d_log_prob, loss.d_entropy)
    np.testing.assert_allclose(d_params, t_params.grad, atol=1e-9)
    np.testing.assert_allclose(loss.d_value, t_value.grad, atol=1e-9)


def test_samples_follow_their_distribution_and_land_in_the_space():
    rng, choice = np.random.default_rng(0), distribution_for(SPACES["discrete"])
    actions = choice.to_action(choice.sample(np.log([[0.1, 0.3, 0.6]] * 20_000), rng))
    shares = [np.mean(actions == action) for action in (-1, 0, 1)]
    np.testing.assert_allclose(shares, [0.1, 0.3, 0.6], atol=0.01)
    normal = distribution_for(spaces.Box(-1, 5, (1,)))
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


def update_once(steps=0, **settings):
    agent = PPO(PPOConfig(name="ppo", minibatch=12, **settings), describe(recipe("Counter")))
    learner = agent.learner(load_backend(), Solo(), seed=0)
    policy = agent.policy(load_backend(), learner.weights())
    return learner.update(collect(recipe("Counter"), policy=policy), steps)


def test_the_kl_limit_stops_a_round_early():
    assert update_once(lr=0.01)["train/n_updates"] == 40
    assert 1 <= update_once(lr=0.01, target_kl=1e-4)["train/n_updates"] < 10


def test_linear_schedules_fall_to_zero():
    linear = {"lr": 0.4, "lr_schedule": "linear", "clip_schedule": "linear", "schedule_steps": 100}
    metrics = update_once(75, **linear)
    assert (metrics["train/learning_rate"], metrics["train/clip_range"]) == (0.1, 0.05)
    assert update_once(150, **linear)["train/learning_rate"] == 0
