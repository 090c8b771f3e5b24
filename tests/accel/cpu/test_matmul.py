"""The matrix product and the elementwise functions, against NumPy in float64."""

import numpy as np
import pytest
from numba import njit

from rollcast.accel.cpu import elementwise, matmul
from rollcast.accel.cpu.compiler import OPTIONS
from rollcast.accel.cpu.dense import DenseStack
from rollcast.accel.cpu.vectors import tile_shape
from rollcast.accel.network import Dense

FINISHES = {
    matmul.LINEAR: lambda total, _: total,
    matmul.TANH: lambda total, _: np.tanh(total),
    matmul.RELU: lambda total, _: np.maximum(total, 0),
    matmul.TANH_SLOPE: lambda total, y: total * (1 - y * y),
    matmul.RELU_SLOPE: lambda total, y: total * (y > 0),
}


@pytest.mark.parametrize(
    "cpu", [("x86_64", "+avx,+avx2"), ("x86_64", "+avx,+avx512f"), ("aarch64", "+neon")], ids=str
)
def test_a_product_of_any_shape_is_right_with_each_cpus_tiles(cpu, monkeypatch):
    """LLVM splits or widens vectors as it must, so any machine can run another's tiles."""
    monkeypatch.setattr(matmul, "tile_shape", lambda *_: tile_shape(*cpu))

    @njit("void(f4[:, :], f4[:, :], f4[:, :], f4[:, :], b1, i8)")
    def product(a, b, out, other, add, finish):
        matmul.multiply(a, b, out, other, add, finish)

    rng = np.random.default_rng(0)
    for _ in range(300):
        rows, columns, depth = rng.integers((1, 1, 0), (20, 120, 12))
        a = np.asarray(rng.standard_normal((rows, depth), np.float32), order=rng.choice(["C", "F"]))
        b = rng.standard_normal((depth, columns), np.float32)
        other = rng.standard_normal((rng.choice([1, rows]), columns), np.float32)
        add, finish = rng.integers((2, len(FINISHES)))
        padded = np.full((rows + 1, columns + 1), 7, np.float32)
        product(a, b, padded[:-1, :-1], other, bool(add), finish)
        expected = FINISHES[finish](a.astype(float) @ b + add * other, other)
        np.testing.assert_allclose(padded[:-1, :-1], expected, rtol=1e-5, atol=1e-5)
        assert (padded[-1] == 7).all() and (padded[:, -1] == 7).all()


def test_a_rows_output_does_not_depend_on_the_other_rows():
    rng = np.random.default_rng(0)
    layers = Dense(37, "tanh"), Dense(3)
    stack = DenseStack(5, layers, rng.standard_normal(6 * 37 + 38 * 3, np.float32))
    x = rng.standard_normal((203, 5), np.float32)
    alone = np.concatenate([stack.infer(row[None]) for row in x])
    np.testing.assert_array_equal(stack.infer(x), alone)


def test_the_elementwise_functions_are_close_and_keep_nan():
    exp, log, tanh = elementwise.exp, elementwise.log, elementwise.tanh

    @njit(fastmath=OPTIONS["fastmath"], error_model="numpy")
    def apply(x, out):
        for index in range(len(x)):
            out[0, index] = exp(x[index])
            out[1, index] = log(np.float32(1) + abs(x[index]))
            out[2, index] = tanh(x[index])

    x = np.append(np.linspace(-80, 80, 4001), [-1e30, 1e30, np.nan]).astype(np.float32)
    out = np.empty((3, len(x)), np.float32)
    apply(x, out)
    inside = x[:-3].astype(float)
    np.testing.assert_allclose(out[0, :-3], np.exp(inside), rtol=5e-6)
    np.testing.assert_allclose(out[1, :-3], np.log1p(abs(inside)), rtol=5e-7, atol=1e-7)
    np.testing.assert_allclose(out[2, :-3], np.tanh(inside), atol=6e-7)
    np.testing.assert_allclose(out[[0, 2], -3:], [[0, np.inf, np.nan], [-1, 1, np.nan]], atol=6e-7)
