"""Keyed random numbers: their distributions, their independence, and their compiled form."""

import pytest
import torch
from compiling import assert_compiles

from rollcast.accel.graph.noise import KeyedNoise

COUNT = 40_000
WEIGHTS = torch.tensor([1.0, 0.0, 3.0])
DRAWS = {  # each with its mean and variance
    "rand": (lambda n: torch.rand(n), 1 / 2, 1 / 12),
    "uniform_": (lambda n: torch.empty(n).uniform_(-1, 3), 1, 16 / 12),
    "randn_like": (lambda n: torch.randn_like(torch.empty(2, n // 2).T), 0, 1),
    "normal": (lambda n: torch.normal(torch.ones(n), 2.0), 1, 4),
    "normal_": (lambda n: torch.empty(n).normal_(-2, 0.5), -2, 0.25),
    "bernoulli": (lambda n: torch.bernoulli(torch.full((n,), 0.2)), 0.2, 0.16),
    "dropout": (lambda n: torch.dropout(torch.ones(n), 0.25, True), 1, 1 / 3),
    "exponential_": (lambda n: torch.empty(n).exponential_(2), 1 / 2, 1 / 4),
    "randint": (lambda n: torch.randint(-3, 4, (n,)), 0, 4),
    "multinomial": (lambda n: torch.multinomial(WEIGHTS.expand(n, 3), 1), 1.5, 0.75),
    "with replacement": (lambda n: torch.multinomial(WEIGHTS, n, True), 1.5, 0.75),
    "second of two": (lambda n: torch.multinomial(WEIGHTS.expand(n, 3), 2)[:, 1], 0.5, 0.75),
}


def drawn(key, draw, periods=()):
    with KeyedNoise(torch.as_tensor(key), periods):
        return draw()


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_its_distributions_moments(name):
    draw, mean, variance = DRAWS[name]
    numbers = drawn(7, lambda: draw(COUNT)).double()
    assert numbers.mean() == pytest.approx(mean, abs=4 * (variance / COUNT) ** 0.5)
    assert numbers.var() == pytest.approx(variance, rel=0.05)


def test_compiled_draws_equal_eager_ones():
    def function(keys):
        return drawn(keys[0], lambda: [torch.randperm(9), *(x[0](10) for x in DRAWS.values())])

    assert_compiles(function, [torch.tensor([-(2**62) - 5, 3])])


def test_near_keys_and_later_draws_are_uncorrelated_at_any_small_shift():
    keys = 0, 1, 2, 2**32, 2**32 + 1, 2**33, -1
    streams = [x for key in keys for x in drawn(key, lambda: [torch.rand(COUNT) for _ in "ab"])]
    shifted = torch.stack([x.roll(shift) for x in streams for shift in range(3)])
    assert (shifted.corrcoef() - torch.eye(len(shifted))).abs().max() < 4.5 / COUNT**0.5


def test_a_key_gives_the_same_numbers_whatever_torchs_seed():
    first = drawn(5, lambda: torch.randn(9))
    torch.manual_seed(1)
    assert torch.equal(drawn(5, lambda: torch.randn(9)), first)


def test_a_draw_with_a_period_repeats_the_smaller_draw():
    one = drawn(5, lambda: torch.randn(1, 3))
    assert torch.equal(drawn(5, lambda: torch.randn(4, 3), [3, 3]), one.expand(4, 3))
