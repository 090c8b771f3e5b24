"""Rollcast's distributions against torch's own, and the samples of compiled policies."""

import numpy as np
import pytest
import torch
from envs import SPACES
from gymnasium import spaces
from torch import distributions

from rollcast.accel.devices import load_backend
from rollcast.agents import (
    PPO,
    Bernoulli,
    Categorical,
    Context,
    Gaussian,
    MultiCategorical,
    SquashedGaussian,
)
from rollcast.proto.description import Description

OUTPUTS = torch.randn(64, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
ALLOWED = torch.arange(6) != torch.arange(64)[:, None] % 7
MEAN, LOG_STD = (OUTPUTS / 2).chunk(2, 1)
NORMAL = distributions.Normal(MEAN, LOG_STD.exp())
PAIRS = {
    "categorical": (
        Categorical(OUTPUTS, ALLOWED),
        distributions.Categorical(logits=OUTPUTS.masked_fill(~ALLOWED, -torch.inf)),
    ),
    "multi-categorical": (
        MultiCategorical(OUTPUTS, [3, 3]),
        distributions.Independent(distributions.Categorical(logits=OUTPUTS.view(64, 2, 3)), 1),
    ),
    "bernoulli": (
        Bernoulli(OUTPUTS),
        distributions.Independent(distributions.Bernoulli(logits=OUTPUTS), 1),
    ),
    "gaussian": (Gaussian(MEAN, LOG_STD), distributions.Independent(NORMAL, 1)),
}


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize(("ours", "theirs"), PAIRS.values(), ids=PAIRS)
def test_a_distribution_equals_torchs(ours, theirs):
    samples = [ours.sample() for _ in range(300)]
    as_theirs = samples[0].to(theirs.mode.dtype)
    torch.testing.assert_close(ours.log_prob(samples[0]), theirs.log_prob(as_theirs))
    torch.testing.assert_close(ours.entropy(), theirs.entropy())
    torch.testing.assert_close(ours.mode, theirs.mode, check_dtype=False)
    estimate = -torch.stack([ours.log_prob(sample) for sample in samples]).mean()
    assert estimate.item() == pytest.approx(theirs.entropy().mean().item(), rel=0.02)


def test_a_squashed_gaussian_equals_torchs():
    ours = SquashedGaussian(MEAN, LOG_STD / 4)
    normal = distributions.Normal(MEAN, (LOG_STD / 4).exp())
    theirs = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    action, log_prob = ours.rsample_with_log_prob()
    torch.testing.assert_close(log_prob, theirs.log_prob(action).sum(1))
    torch.testing.assert_close(ours.log_prob(action), log_prob)


def explored(action_space, outputs):
    """Return 20,000 actions, and their samples, of a policy whose parameters end with these."""
    agent = PPO(PPO.Config(name="ppo", hidden=[]), Description("", SPACES["scalar"], action_space))
    parameters = np.zeros(agent.policy_size(), np.float32)
    parameters[-len(outputs) :] = outputs
    zeros = np.zeros(20_000, np.int32)
    policy = agent.policy(load_backend(), {"parameters": parameters})
    context = Context(np.random.default_rng(0), zeros, zeros)
    (actions,), recorded = policy.act((zeros[:, None].astype("f4"),), context)
    return actions, recorded["sample"]


def test_compiled_samples_follow_their_distribution_and_land_in_the_space():
    actions, _ = explored(SPACES["discrete"], np.log([0.1, 0.3, 0.6]))
    shares = [np.mean(actions == action) for action in (-1, 0, 1)]
    np.testing.assert_allclose(shares, [0.1, 0.3, 0.6], atol=0.01)
    bits, _ = explored(spaces.MultiBinary(2), np.log([1 / 3, 9]))
    np.testing.assert_allclose(bits.mean(axis=0), [0.25, 0.9], atol=0.01)
    actions, samples = explored(spaces.Box(-1, 5, (1,)), [3, np.log(2)])
    np.testing.assert_allclose([samples.mean(), samples.std()], [3, 2], atol=0.04)
    assert (actions.min(), actions.max()) == (-1, 5)
