"""Rollcast's distributions against torch's own, and the samples of the kernels' policies."""

import numpy as np
import pytest
import torch
from envs import SPACES
from gymnasium import spaces
from torch import distributions

from rollcast.agents import Bernoulli, Categorical, Gaussian, MultiCategorical, SquashedGaussian
from rollcast.agents.acting.samplers import sampler_for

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


def test_the_kernels_samples_follow_their_distribution_and_land_in_the_space():
    rng = np.random.default_rng(0)
    choice = sampler_for(SPACES["discrete"])
    (actions,) = choice.to_action(choice.sample(np.log([[0.1, 0.3, 0.6]] * 20_000), rng))
    shares = [np.mean(actions == action) for action in (-1, 0, 1)]
    np.testing.assert_allclose(shares, [0.1, 0.3, 0.6], atol=0.01)
    bits = sampler_for(spaces.MultiBinary(2)).sample(np.log([[1 / 3, 9]] * 20_000), rng)
    np.testing.assert_allclose(bits.mean(axis=0), [0.25, 0.9], atol=0.01)
    normal = sampler_for(spaces.Box(-1, 5, (1,)))
    samples = normal.sample(np.array([[3, np.log(2)]] * 20_000), rng)
    np.testing.assert_allclose([samples.mean(), samples.std()], [3, 2], atol=0.04)
    assert normal.to_action(samples)[0].min() == -1
    assert normal.to_action(samples)[0].max() == 5
