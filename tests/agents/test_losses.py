"""Each loss's hand-written gradient against the paper's formula under torch's autograd."""

import numpy as np
import pytest
import torch
from envs import SPACES
from torch import distributions

from rollcast.agents.a2c import a2c_loss
from rollcast.agents.continuous import critic_loss
from rollcast.agents.fused.distributions import distribution_for, masked
from rollcast.agents.ppo import PPOConfig, ppo_loss
from rollcast.agents.q_learning import action_values, action_values_backward, dqn_loss
from rollcast.agents.sac import sac_actor_loss, squashed_gaussian

CONFIG = PPOConfig(name="ppo", value_coef=0.7, entropy_coef=0.1)


def leaves(*arrays):
    return [torch.tensor(array, requires_grad=True) for array in arrays]


def assert_agree(loss, gradients, expected, tensors):
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for ours, theirs in zip(gradients, torch.autograd.grad(expected, tensors), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-7, rtol=1e-5)


def torch_scores(name, params, sample):
    if name == "box":
        mean, log_std = params.chunk(2, dim=1)
        parts = [distributions.Normal(mean[:, i], log_std[:, i].exp()) for i in range(4)]
    elif name == "multi_binary":
        parts = [distributions.Bernoulli(logits=column) for column in params.T]
    else:
        sizes = [3] if name == "discrete" else [2, 3, 4, 5]
        parts = [distributions.Categorical(logits=logits) for logits in params.split(sizes, dim=1)]
    columns = torch.tensor(sample, dtype=torch.float64).reshape(len(sample), -1).T
    log_prob = sum(part.log_prob(column) for part, column in zip(parts, columns, strict=True))
    return log_prob, sum(part.entropy() for part in parts)


@pytest.mark.parametrize("agent", ["ppo", "a2c"])
@pytest.mark.parametrize("name", ["discrete", "box", "multi_discrete", "multi_binary"])
def test_actor_critic_losses(name, agent):
    rng = np.random.default_rng(0)
    distribution = distribution_for(SPACES[name])(SPACES[name])
    params = rng.normal(0, 0.5, (64, distribution.units + distribution.constants))
    if name == "discrete":
        params = masked(params, np.arange(3) != rng.integers(4, size=(64, 1)))
    sample = distribution.sample(params, rng)
    log_prob, entropy, backward = distribution.evaluate(params, sample)
    value, advantage, target, drift = rng.normal(size=(4, 64))
    given = {"advantage": advantage, "target": target, "config": CONFIG}
    old = log_prob + 0.3 * drift

    tensors = leaves(params, value)
    t_log_prob, t_entropy = torch_scores(name, tensors[0], sample)
    t_old, t_advantage, t_target = map(torch.tensor, (old, advantage, target))
    if agent == "ppo":
        loss = ppo_loss(log_prob, entropy, value, old_log_prob=old, clip=0.2, **given)
        assert 0.2 < loss.metrics["train/clip_fraction"] < 0.8
        ratio = (t_log_prob - t_old).exp()
        gain = torch.min(ratio * t_advantage, ratio.clamp(0.8, 1.2) * t_advantage)
    else:
        loss = a2c_loss(log_prob, entropy, value, **given)
        gain = t_log_prob * t_advantage
    expected = (-gain + 0.7 * (tensors[1] - t_target) ** 2 - 0.1 * t_entropy).mean()
    gradients = backward(loss.d_log_prob, loss.d_entropy), loss.d_value
    assert_agree(loss.metrics["train/loss"], gradients, expected, tensors)


def test_the_dueling_dqn_loss():
    rng = np.random.default_rng(0)
    outputs = rng.normal(size=(32, 3)), rng.normal(size=(32, 1))
    action = rng.integers(3, size=32)
    target = rng.normal(size=32)
    weight = rng.random(32)
    loss, d_values, _ = dqn_loss(
        action_values(outputs), action=action, target=target, weight=weight, delta=0.7
    )
    advantage, value = leaves(*outputs)
    taken = (value + advantage - advantage.mean(1, keepdim=True))[range(32), action]
    huber = torch.nn.functional.huber_loss(taken, torch.tensor(target), reduction="none", delta=0.7)
    expected = (torch.tensor(weight) * huber).mean()
    assert_agree(loss, action_values_backward(d_values, dueling=True), expected, [advantage, value])


def test_the_critics_loss():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(2, 32, 1))
    target, weight = rng.random((2, 32))
    loss, gradients, _ = critic_loss(values, target=target, weight=weight)
    tensors = leaves(*values)
    t_target = torch.tensor(target)
    t_weight = torch.tensor(weight)
    expected = sum((t_weight * (value[:, 0] - t_target) ** 2).mean() for value in tensors)
    assert_agree(loss, gradients, expected, tensors)


def test_the_sac_actors_loss_through_two_linear_critics():
    rng = np.random.default_rng(0)
    outputs = rng.normal(0, 0.5, (32, 4))
    critics = rng.normal(size=(2, 2, 1))
    drawn = squashed_gaussian(outputs, np.random.default_rng(1))
    loss, d_values, d_log_prob = sac_actor_loss(drawn.action @ critics, drawn.log_prob, 0.3)
    d_action = sum(d_value @ critic.T for d_value, critic in zip(d_values, critics, strict=True))

    tensors = leaves(outputs)
    mean, log_std = tensors[0].chunk(2, dim=1)
    noise = torch.tensor(np.random.default_rng(1).standard_normal((32, 2), np.float32))
    action = torch.tanh(mean + log_std.exp() * noise)
    normal = distributions.Normal(mean, log_std.exp())
    log_prob = distributions.TransformedDistribution(normal, distributions.TanhTransform()).log_prob
    expected = (
        0.3 * log_prob(action).sum(1) - (action @ torch.tensor(critics)).amin(0)[:, 0]
    ).mean()
    assert_agree(loss, [drawn.backward(d_action, d_log_prob)], expected, tensors)
