"""Two graphs that between them have every operation, and every type of number."""

import math

import torch
from backends import record
from torch import nn

from rollcast.accel.graph.noise import KeyedNoise

INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


def record_results(compute):
    """Record code that returns tensors, as writes to arrays named `result.N`."""
    results = {f"result.{n}": torch.zeros(x.shape, dtype=x.dtype) for n, x in enumerate(compute())}

    def work():
        for result, value in zip(results.values(), compute(), strict=True):
            result.copy_(value.detach())

    return record(work, **results)


def arithmetic():
    x = torch.tensor([-2.5, -0.0, 0.3, 7.0, math.nan, math.inf, 1e-3])
    y = x.flip(0)
    finite = x[:4]
    doubles = finite.double() / 3
    extremes = [torch.iinfo(kind) for kind in INTEGERS]
    integers = [
        torch.tensor([info.min, info.max, 3, 100], dtype=kind)
        for kind, info in zip(INTEGERS, extremes, strict=True)
    ]

    def compute():
        floats = [x.exp(), x.log(), x.tanh(), x.sqrt(), x.floor(), x.sin(), x.cos(), x.abs() ** y]
        floats += [x.relu(), x.maximum(y), x.minimum(y), -x / y, x.where(x < y, -math.inf)]
        results = [torch.stack(floats), x.amax(), y.amin(), finite.argmax(), finite.to(torch.int16)]
        results += [(doubles.exp() * 0.1 + 1).cumsum(0), (x != x) | (x <= y), (finite > 0).all()]
        for n in integers:
            wrapped = [n * n + n, -n, n.abs(), n >> 2 ^ n & 5, n.div(7, rounding_mode="floor")]
            results += [torch.stack(wrapped), n.amax(), n.float()]
        return results

    return record_results(compute)


def gradients():
    """A loss with a convolution, a norm, a recurrent core, indexing and noise, in mixed sizes."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        images = torch.randint(256, (9, 3, 11, 12), dtype=torch.uint8)
        rows = torch.randperm(9)[:8]
        actions = torch.randint(5, (8, 1))
        convs = nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Conv2d(4, 3, 2, 2), nn.Flatten()
        trunk = nn.Sequential(*convs, nn.Linear(27, 12), nn.LayerNorm(12), nn.Tanh())
        core = nn.GRUCell(12, 5)
    key = torch.tensor(123456789012345)

    def compute():
        with KeyedNoise(key):
            x = trunk(images[rows] / 255) + torch.randn(8, 12)
        loss = core(x, core(x)).log_softmax(1).gather(1, actions).mean()
        slopes = torch.autograd.grad(loss, [*trunk.parameters(), *core.parameters()])
        return loss, *slopes

    return record_results(compute)
