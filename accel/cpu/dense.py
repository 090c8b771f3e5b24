"""A stack of dense layers, run by the fused kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.accel.cpu import kernels
from rollcast.accel.network import Dense

_ACTIVATIONS = {"linear": kernels.LINEAR, "tanh": kernels.TANH, "relu": kernels.RELU}
_NO_ROWS = np.empty((0, 0), np.float32)


def _kernel_input(array: np.ndarray) -> np.ndarray:
    """Return `array` as the kernels' signatures need it: contiguous, writeable and float32."""
    array = np.ascontiguousarray(array, np.float32)
    return array if array.flags.writeable else array.copy()


class DenseStack:
    def __init__(self, width: int, layers: Sequence[Dense], parameters: np.ndarray) -> None:
        widths = [width, *(layer.units for layer in layers)]
        rows = [
            (inputs, layer.units, _ACTIVATIONS[layer.activation], layer.units * layer.bias)
            for inputs, layer in zip(widths, layers, strict=False)
        ]
        self._layers = np.array(rows, np.int64)
        self._parameters = parameters
        self._units = widths[-1]
        self._tape_width = sum(widths[1:])

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        rows = len(x)
        x = _kernel_input(x)
        tape = np.empty(rows * self._tape_width, np.float32)
        kernels.dense_forward(self._parameters, self._layers, x, tape)
        y = tape[rows * (self._tape_width - self._units) :].reshape(rows, self._units)
        return y, (x, tape)

    def infer(self, x: np.ndarray) -> np.ndarray:
        return self.forward(x)[0]

    def backward(
        self, tape: Any, d_y: np.ndarray, d_parameters: np.ndarray, to_input: bool
    ) -> np.ndarray | None:
        x, activations = tape
        d_x = np.empty_like(x) if to_input else _NO_ROWS
        d_y = _kernel_input(d_y)
        kernels.dense_backward(
            self._parameters, self._layers, x, activations, d_y, d_parameters, d_x
        )
        return d_x if to_input else None
