"""A stack of dense layers, a call at a time. `programs/layers.py` has those of a fused update."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rollcast.accel.cpu import kernels
from rollcast.accel.cpu.matmul import ACTIVATIONS
from rollcast.accel.network import Dense

LARGE_STACK = 400_000
"""With this many parameters the weights overflow the cache, and BLAS's repacking pays off."""


def _kernel_input(array: np.ndarray) -> np.ndarray:
    """Return `array` as the kernels' signatures need it: contiguous, writeable and float32."""
    array = np.ascontiguousarray(array, np.float32)
    return array if array.flags.writeable else array.copy()


def layer_rows(width: int, layers: Sequence[Dense]) -> list[tuple[int, int, int, int]]:
    """Return the rows of the kernels' `layers`, for a stack whose input has `width` numbers."""
    widths = [width, *(layer.units for layer in layers)]
    return [
        (inputs, layer.units, ACTIVATIONS[layer.activation], layer.units * layer.bias)
        for inputs, layer in zip(widths, layers, strict=False)
    ]


class DenseStack:
    """Its tape is good for any number of `backward` calls."""

    def __init__(self, width: int, layers: Sequence[Dense], parameters: np.ndarray) -> None:
        widths = [width, *(layer.units for layer in layers)]
        self._rows = layer_rows(width, layers)
        self._layers = np.array(self._rows, np.int64)
        self._parameters = parameters
        self._units = widths[-1]
        self._tape_width = sum(widths[1:])

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        rows = len(x)
        x = _kernel_input(x)
        tape = np.empty(rows * self._tape_width, np.float32)
        if self._parameters.size < LARGE_STACK:
            kernels.dense_forward(self._parameters, self._layers, x, tape)
        else:
            ys = self._outputs(tape, rows)
            for inputs, y, (weight, bias, activation) in zip(
                [x, *ys], ys, self._views(self._parameters), strict=False
            ):
                kernels.activate(np.matmul(inputs, weight, out=y), bias, activation)
        y = tape[rows * (self._tape_width - self._units) :].reshape(rows, self._units)
        return y, (x, tape)

    def infer(self, x: np.ndarray) -> np.ndarray:
        return self.forward(x)[0]

    def backward(
        self, tape: Any, d_y: np.ndarray, d_parameters: np.ndarray, to_input: bool
    ) -> np.ndarray | None:
        x, activations = tape
        ys = [x, *self._outputs(activations, len(x))]
        weights = [weight for weight, _, _ in self._views(self._parameters)]
        d_y = np.array(d_y, np.float32, order="C")
        # The learner reports a gradient that is not finite, so NumPy need not warn of one.
        with np.errstate(all="ignore"):
            for index, views in reversed(list(enumerate(self._views(d_parameters)))):
                d_weight, d_bias, activation = views
                d_bias[:] = 0
                kernels.activation_backward(d_y, ys[index + 1], d_bias, activation)
                np.matmul(ys[index].T, d_y, out=d_weight)
                if index or to_input:
                    d_y = d_y @ weights[index].T
        return d_y if to_input else None

    def _views(self, flat: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Yield each layer's weight, bias and activation. A layer with no bias gets zeros."""
        start = 0
        for width, units, activation, biases in self._rows:
            stop = start + width * units
            bias = flat[stop : stop + units] if biases else np.zeros(units, np.float32)
            yield flat[start:stop].reshape(width, units), bias, activation
            start = stop + biases

    def _outputs(self, tape: np.ndarray, rows: int) -> list[np.ndarray]:
        outputs = []
        for _, units, _, _ in self._rows:
            outputs.append(tape[: rows * units].reshape(rows, units))
            tape = tape[rows * units :]
        return outputs
