"""The emitted loops and functions, against torch and NumPy in float64."""

import random

import numpy as np
import pytest
import torch
from compiling import assert_compiles, record, run

from rollcast.accel.cpu.code import machine
from rollcast.accel.cpu.code.loops import Vectors, emit_loops
from rollcast.accel.graph.batching import with_rows


def products(a, b, bias, out):
    """Write inside a margin, which must stay as it is."""
    out[1:-1, 1:-1] = (a @ b + bias).tanh()
    wide = a.double() @ b.double()
    return wide, a.T.contiguous(), a.amax(0), b.sum(1), b.argmin(0), a[a.argmax(0)] < 0


@pytest.mark.parametrize("vectors", [Vectors(16, 4), Vectors(8, 2), Vectors(4, 4), Vectors(4, 2)])
def test_loops_of_any_shape_are_right_with_each_cpus_vectors(vectors, monkeypatch):
    """LLVM splits or widens vectors as it must, so any machine can run another's tiles."""
    monkeypatch.setattr(machine, "emit_loops", lambda loops, _: emit_loops(loops, vectors))
    monkeypatch.setattr(machine, "_addresses", {})
    rng = random.Random(vectors.lanes + vectors.per_tile)
    torch.manual_seed(0)
    for rows, columns, depth in [(16, 64, 8), (7, 85, 3), (2, rng.randint(1, 20), 77)]:
        a = rng.choice([torch.randn(rows, depth), torch.randn(depth, rows).T])
        b = rng.choice([torch.randn(depth, columns), torch.randn(columns, depth).T])
        out = torch.full((rows + 2, columns + 2), 7.0)
        assert_compiles(products, [a, b, torch.randn(columns), out])


def test_a_rows_output_does_not_depend_on_the_other_rows():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(5, 37), torch.nn.Tanh(), torch.nn.Linear(37, 3))
    one = {"x": torch.zeros(1, 5), "y": torch.zeros(1, 3)}
    recorder = record(lambda: one["y"].copy_(network(one["x"]).detach()), one)
    graph = with_rows(recorder.graph(), 203, one)
    x = torch.randn(203, 5)
    results = torch.zeros(2, 203, 3)
    run(graph, recorder.arrays | {"x": x, "y": results[0]})
    run(graph, recorder.arrays | {"x": x.flip(0), "y": results[1]})
    assert torch.equal(results[0], results[1].flip(0))


def test_the_elementwise_functions_are_close_and_keep_nan():
    x = torch.cat([torch.linspace(-80, 80, 4001), torch.tensor([-1e30, 1e30, torch.nan])])
    out = torch.zeros(3, len(x))
    recorder = record(lambda: out.copy_(torch.stack([x.exp(), (1 + x.abs()).log(), x.tanh()])))
    out.zero_()
    run(recorder.graph(), recorder.arrays)
    inside = x[:-3].double().numpy()
    np.testing.assert_allclose(out[0, :-3], np.exp(inside), rtol=5e-6)
    np.testing.assert_allclose(out[1, :-3], np.log1p(abs(inside)), rtol=5e-7, atol=1e-7)
    np.testing.assert_allclose(out[2, :-3], np.tanh(inside), atol=6e-7)
    np.testing.assert_allclose(out[[0, 2], -3:], [[0, np.inf, np.nan], [-1, 1, np.nan]], atol=6e-7)
