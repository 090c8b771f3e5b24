"""Seeded random networks, losses and writes in place, against torch and across thread counts."""

import random

import pytest
import torch
from compiling import assert_compiles
from torch.nn import functional

from rollcast.accel.cpu import program, rows

F = functional
ROWS = 1, 2, 9, 33, 65, 130, 301, 1100
WIDTHS = 1, 2, 3, 7, 8, 17, 33, 65, 130


def choices(x):
    """Return a column for each row, which rounding cannot change."""
    return torch.arange(len(x)) * 7 % x.shape[1]


def changed_in_place(x, _):
    x = x * 1
    x[::2] += 1
    x[:, -1] = x[:, 0] * 2
    x.T[: x.shape[1] // 2].mul_(0.5)
    return x


# Each takes a matrix, and a function that makes parameters. None has a kink for rounding to cross.
LAYERS = [
    *[lambda x, new: F.linear(x, weight := new(None, x.shape[1]), new(len(weight))).tanh()] * 4,
    lambda x, new: x @ new(x.shape[1], None),
    lambda x, new: new(None, len(x)) @ x,
    lambda x, new: F.layer_norm(x, x.shape[1:], new(x.shape[1]), eps=0.1),
    lambda x, new: x * new(len(x), 1) + new(x.shape[1]),
    lambda x, new: torch.cat([x, new(len(x), None)], 1),
    lambda x, new: torch.cat([new(None, x.shape[1]), x]),
    lambda x, new: torch.stack([x, x.sin()], 1).flatten(1),
    lambda x, new: (x[:, :, None] * new(3)).tanh().sum(-1),
    lambda x, _: F.elu(x) + x.relu().square() / 4,
    lambda x, _: x.log_softmax(1),
    lambda x, _: x.softmax(0) * len(x) ** 0.5,
    lambda x, _: (x - x.mean(0)) / (x.var(0, correction=0) + 0.1).sqrt(),
    lambda x, _: x - x.detach().amax(1, keepdim=True) + x.detach().amin(),
    lambda x, _: x + x.gather(1, choices(x)[:, None]),
    lambda x, _: x * x[torch.arange(len(x)), choices(x)][:, None].sigmoid(),
    lambda x, _: x.scatter(1, choices(x)[:, None], 0.5),
    lambda x, _: x[choices(x.T)] if len(x) < 400 else x,
    lambda x, _: x.flip(0) + x.cos(),
    lambda x, _: x.roll(1, 0) - x.flip(1),
    lambda x, _: x[len(x) // 3 :, ::2],
    lambda x, _: x + x.logsumexp(1, keepdim=True) / 4,
    lambda x, _: x.T,
    lambda x, _: x.reshape(x.shape[::-1]),
    lambda x, _: (x.T @ x / len(x)).tanh(),
    lambda x, _: x.double().sin().float(),
    changed_in_place,
]
WRITES = [
    lambda a, b: a.add_(b.sin()),
    lambda a, b: a.lerp_(b * 2, 0.25),
    lambda a, b: a.copy_(b.clone()),
    lambda a, b: a.copy_(b.flip(0) + a),
    lambda a, b: a.copy_((a + b).roll(1, 1)),
    lambda a, b: a.copy_((a.T @ b).tanh() if len(a) == len(a.T) else a * b),
    lambda a, b: a.sub_(b.mean(0)),
    lambda a, b: a.mul_(b.cos().mean(1, keepdim=True)),
    lambda a, b: a[1:].add_(b[:-1].clone()),
    lambda a, b: a[:, ::2].copy_(b[:, ::2].cos()),
    lambda a, b: a.T.copy_(b.T.tanh()),
    lambda a, b: a[-1].zero_(),
    lambda a, b: torch.mul(a, b.tanh(), out=a),
    lambda a, b: b.flip(0).sin() * 2,
    lambda a, b: (a * b).tanh(),
    lambda a, b: a.clone(),
    lambda a, b: a[torch.arange(len(a)) * 5 % len(a)],
]


@pytest.fixture(autouse=True)
def _small_work_is_cut_and_shared(monkeypatch):
    monkeypatch.setattr(program, "_WORK_TO_SHARE", 0)
    monkeypatch.setattr(rows, "_BLOCK_ELEMENTS", 512)


def random_network(seed):
    """Return a function, and the table, batch's rows and parameters that it takes."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layers = rng.choices(LAYERS, k=rng.randint(2, 6))
    count = rng.choice(ROWS)
    inputs = [torch.randn(count, rng.choice(WIDTHS), requires_grad=True), torch.randperm(count)]
    is_gathered = rng.random() < 0.7

    def create(*shape):
        shape = [size or rng.choice(WIDTHS) for size in shape]
        inputs.append((torch.randn(shape) / max(shape) ** 0.5).requires_grad_())
        return inputs[-1]

    def network(table, picks, new):
        x = table.detach()[picks] + table.mean() if is_gathered else table
        for layer in layers:
            x = layer(x, new)
        return x, x.square().mean()

    def function(table, picks, *parameters):
        remaining = iter(parameters)
        return network(table, picks, lambda *_: next(remaining))

    network(*inputs, create)
    return function, inputs


def random_writes(seed):
    """Return a function that changes tensors, two of which are parts of one buffer."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = rng.choice([(1, 3), (9, 1), (130, 130), (301, 17), (200, 64)])
    steps = [(rng.choice(WRITES), rng.random(), rng.random()) for _ in range(rng.randint(2, 8))]

    def function(buffer, other):
        tensors = [*buffer, other]
        for write, *picks in steps:
            result = write(*(tensors[int(pick * len(tensors))] for pick in picks))
            tensors += [result] * (result.shape == shape)
        return tensors[-1]

    return function, [torch.randn(2, *shape), torch.randn(shape)]


@pytest.mark.parametrize("seed", range(16))
def test_a_random_network_equals_torch_and_is_the_same_on_any_threads(seed):
    assert_compiles(*random_network(seed), threads=(1, 2, 3), tolerance=1e-3)


@pytest.mark.parametrize("seed", range(40))
def test_random_writes_in_place_equal_torchs_on_any_threads(seed):
    assert_compiles(*random_writes(seed), threads=(1, 2, 3), tolerance=1e-4)
