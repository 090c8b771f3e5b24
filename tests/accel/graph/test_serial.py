"""A graph's bytes: what is read is either refused, or stays within its arrays when it runs."""

import math
import random
import zlib
from contextlib import suppress

import msgpack
import numpy as np
import pytest
import torch
from compiling import record, run

from rollcast.accel.graph.ir import ELEMENTWISE, REDUCTIONS, arrays_of, nodes_of
from rollcast.accel.graph.recorder import call_on_host
from rollcast.accel.graph.serial import DTYPES, from_bytes, to_bytes

OPS = [*ELEMENTWISE, *REDUCTIONS, "input", "const", "table", "iota", "gather", "assemble", "call"]
STRANGE = [None, True, -1, 0, 2**31, 2**63, -(2**63), 0.5, math.nan, "x", b"x", [], [1], {}]
GUARD = 64


@pytest.fixture(scope="module")
def data():
    return sample_bytes()


def sample_bytes():
    image = torch.ones(1, 2, 5, 5)
    weight = torch.ones(3, 2, 2, 2)
    index = torch.zeros(4, dtype=torch.int64)
    result = torch.zeros(3, 4)

    def work():
        x = torch.conv2d(image, weight, padding=1, stride=4).view(3, 4).relu()
        x = x.flip(1) @ x.T @ x[:, index // 2 >> 1] * torch.tensor([1.0, 2, 3, 4])
        result.copy_(x.softmax(1))
        index[:3] = x.argmax(1)

    return to_bytes(record(work).graph())


def mutated(data, rng):
    """Return the bytes with a few of their items changed, removed or repeated."""
    tree = msgpack.unpackb(zlib.decompress(data))
    for _ in range(rng.randint(1, 2)):
        places = []
        pending = [tree]
        for items in pending:
            places += [(items, n) for n in range(len(items))]
            pending += [x for x in items if isinstance(x, list)]
        items, n = rng.choice(places)
        if rng.random() < 0.1:
            items[n : n + 1] = [items[n]] * rng.choice([0, 2])
        elif rng.random() < 0.2 or not isinstance(items[n], int | str):
            items[n] = rng.choice(STRANGE)
        elif isinstance(items[n], str):
            items[n] = rng.choice(sorted(DTYPES) if items[n] in DTYPES else OPS)
        else:
            items[n] = max(-(2**63), min(2**63, items[n] + rng.choice([-7, -2, -1, 1, 2, 30])))
    return zlib.compress(msgpack.packb(tree))


def assert_runs_safely(graph):
    """Run it between guards, unless it would need too much memory."""
    if any(node.size > 10**6 for node in nodes_of(graph)):
        return
    nodes = arrays_of(graph)
    padded = {name: np.ones(x.size + 2 * GUARD, x.dtype) for name, x in nodes.items()}
    with suppress(IndexError):
        run(graph, {name: x[GUARD:-GUARD] for name, x in padded.items()})
    assert all((x[:GUARD] == 1).all() and (x[-GUARD:] == 1).all() for x in padded.values())


def test_a_graph_comes_back_as_it_was_sent(data):
    assert to_bytes(from_bytes(data)) == data


def test_a_mutated_graph_is_refused_or_runs_safely(data):
    rng = random.Random(0)
    accepted = 0
    for _ in range(500):
        try:
            graph = from_bytes(mutated(data, rng))
        except ValueError:
            continue
        accepted += 1
        assert_runs_safely(graph)
    assert 10 < accepted < 250


def test_cut_or_foreign_bytes_are_refused(data):
    for damaged in (b"", b"graph", data[: len(data) // 2], data[1:], zlib.compress(b"\xc1")):
        with pytest.raises(ValueError):
            from_bytes(damaged)


def test_a_view_past_its_array_is_refused(data):
    (target, value), *_ = from_bytes(data)
    for offset in (-1, 1):
        with pytest.raises(ValueError, match="reaches past"):
            from_bytes(to_bytes(((target._replace(offset=offset * target.node.size), value),)))


def test_a_call_is_never_read():
    x = torch.ones(2)
    with pytest.raises(ValueError, match="call"):
        from_bytes(to_bytes(record(lambda: call_on_host(np.ndarray.sort, x)).graph()))
