"""The conformance suite: every backend that is here, against the torch code that was recorded."""

import numpy as np
import pytest
import torch
from backends import KERNELS, backend_named, on, record
from every_operation import arithmetic, gradients
from hypothesis import given
from hypothesis import strategies as st

from rollcast.accel.graph.recorder import call_on_host


def compiled(backend, work, stop=None, **named):
    graph, arrays, _ = record(work, **named)
    program = backend.compile(graph, stop)
    program.bind(arrays)
    return program


@on(*KERNELS)
@pytest.mark.parametrize("case", [arithmetic, gradients])
def test_every_operation_equals_torchs(case, backend):
    graph, arrays, expected = case()
    backend = backend_named(backend)
    program = backend.compile(graph)
    program.bind(arrays)
    backend.run([program])
    for name, values in expected.items():
        if values.dtype.kind == "f":
            tolerance = 1e-4 if values.dtype == np.float32 else 1e-12
            np.testing.assert_allclose(arrays[name], values, tolerance, tolerance / 100, True, name)
        else:
            np.testing.assert_array_equal(arrays[name], values, name)


@on(*KERNELS)
def test_a_long_sum_keeps_its_small_terms(backend):
    terms = torch.full((300_001,), 0.1)
    total = torch.zeros(())
    backend = backend_named(backend)
    backend.run([compiled(backend, lambda: total.copy_(terms.sum()))])
    assert total.item() == pytest.approx(30_000.1, rel=1e-4)


@on(*KERNELS)
def test_programs_take_turns_on_shared_arrays_with_calls_until_one_is_stopped(backend):
    total = torch.zeros(2)
    term = torch.zeros(2)
    seen = torch.zeros(2)
    is_done = torch.tensor(False)
    calls = []

    def swap(values):
        calls.append(values.tolist())
        values[:] = values[::-1]

    def add():
        call_on_host(swap, total.add_(term))
        is_done.copy_(seen.copy_(total).sum() > 30)

    backend = backend_named(backend)
    adding = compiled(backend, add, "is_done", term=term, seen=seen, is_done=is_done)
    doubling = compiled(backend, lambda: total.mul_(2))
    history = np.full((8, 2), -1, "f4")
    adding.bind({"term": np.arange(16, dtype="f4").reshape(8, 2), "seen": history}, by_update=True)
    calls.clear()
    backend.run([adding, doubling] * 3, first=1)
    # [2, 3] is swapped and doubled, [6, 7] is added, and the swapped sum is 23. Then comes 67.
    assert calls == [[2, 3], [12, 11], [32, 35]]
    assert history[1::2].tolist() == [[3, 2], [11, 12], [35, 32], [-1, -1]]
    total.fill_(1)
    backend.run([doubling, adding, doubling])
    assert total.tolist() == [2, 2]
    assert len(calls) == 3


@on(*KERNELS)
def test_a_ring_is_read_as_it_changes_and_an_index_beyond_it_raises(backend):
    ring = torch.arange(12.0).view(6, 2)
    rows = torch.tensor([5, 0, 3])
    batch = torch.zeros(3, 2)
    backend = backend_named(backend)
    program = compiled(backend, lambda: batch.copy_(ring[rows]))
    for changed in ([0], [5, 0], [2, 3]):
        ring[changed] += 100
        backend.rows_changed(ring.numpy(), np.array(changed))
        backend.run([program])
        assert batch.equal(ring[rows])
    for row in (6, -7, 2**40):
        rows[1] = row
        with pytest.raises(IndexError, match="out of range"):
            backend.run([program])
    rows[1] = -2
    backend.run([program])
    assert batch.equal(ring[rows])


@on(*KERNELS)
@given(st.integers(0, 2**32), st.integers(1, 70), st.integers(2, 9))
def test_a_sum_tree_finds_what_a_running_sum_does(backend, seed, size, fanout):
    rng = np.random.default_rng(seed)
    tree = backend_named(backend).sum_tree(size, fanout)
    priorities = np.zeros(size)
    for _ in range(4):
        leaves = rng.permutation(size)[: size // 2 + 1]
        priorities[leaves] = [1, *rng.integers(3, size=len(leaves) - 1)]
        tree.set(np.tile(leaves, 2), np.append(leaves + 9.0, priorities[leaves]))  # the last counts
        assert tree.get(np.arange(size)).tolist() == priorities.tolist()
        assert tree.total == priorities.sum()
        sums = np.arange(0, tree.total, 0.5)
        expected = np.searchsorted(priorities.cumsum(), sums, "right")
        assert tree.find(sums).tolist() == expected.tolist()
        assert tree.find(np.array([tree.total + 1e-9])) == np.flatnonzero(priorities)[-1]
