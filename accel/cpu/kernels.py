"""Numba kernels on the flat parameter buffer, compiled on first import and cached on disk.

A stack of dense layers is given by `layers`, a row (inputs, units, activation, biases) for each.
Its tape holds each layer's [N, units] output in turn.
"""

from typing import Any

import numpy as np
from numba import carray, types
from numba.extending import intrinsic

from rollcast.accel.cpu.compiler import OPTIONS as OPTIONS
from rollcast.accel.cpu.compiler import compiled
from rollcast.accel.cpu.elementwise import f32, tanh
from rollcast.accel.cpu.matmul import RELU as RELU
from rollcast.accel.cpu.matmul import TANH, multiply

_BLOCK_ROWS = 96
"""The rows that go through a whole stack together, so that their activations stay cached."""


@compiled("void(f4[:, ::1], f4[::1], i8)")
def activate(y: np.ndarray, bias: np.ndarray, activation: int) -> None:
    """Add the bias to each row of `y` and apply the activation, in place."""
    for row in range(y.shape[0]):
        values = y[row]
        if activation == TANH:
            for unit in range(values.size):
                values[unit] = tanh(values[unit] + bias[unit])
        elif activation == RELU:
            for unit in range(values.size):
                value = values[unit] + bias[unit]
                values[unit] = f32(0) if value < f32(0) else value
        else:
            for unit in range(values.size):
                values[unit] += bias[unit]


@compiled("void(f4[:, ::1], f4[:, ::1], f4[::1], i8)")
def activation_backward(
    d_y: np.ndarray, y: np.ndarray, d_bias: np.ndarray, activation: int
) -> None:
    """Backpropagate `d_y` through the activation in place, and add its rows to `d_bias`."""
    for row in range(y.shape[0]):
        gradients = d_y[row]
        values = y[row]
        if activation == TANH:
            for unit in range(values.size):
                gradients[unit] *= f32(1) - values[unit] * values[unit]
        elif activation == RELU:
            for unit in range(values.size):
                gradients[unit] = gradients[unit] if values[unit] > f32(0) else f32(0)
        for unit in range(values.size):
            d_bias[unit] += gradients[unit]


@intrinsic
def _pointer(_: Any, flat: Any, offset: Any) -> Any:
    """Return the address of an element. A view made from it costs no reference count."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, values[0])
        return builder.gep(array.data, [values[1]])

    return types.CPointer(flat.dtype)(flat, types.int64), generate


@compiled("void(f4[::1], i8[:, ::1], f4[:, ::1], f4[::1])")
def dense_forward(
    parameters: np.ndarray, layers: np.ndarray, x: np.ndarray, tape: np.ndarray
) -> None:
    """Fill `tape` with every layer's output. A row's result does not depend on the other rows."""
    rows = x.shape[0]
    for first in range(0, rows, _BLOCK_ROWS):
        count = min(_BLOCK_ROWS, rows - first)
        inputs = carray(_pointer(x, first * x.shape[1]), (count, x.shape[1]))
        offset = 0
        tape_offset = 0
        for layer in range(layers.shape[0]):
            width = layers[layer, 0]
            units = layers[layer, 1]
            biases = layers[layer, 3]
            weight = carray(_pointer(parameters, offset), (width, units))
            bias = carray(_pointer(parameters, offset + width * units), (1, units))
            y = carray(_pointer(tape, tape_offset + first * units), (count, units))
            multiply(inputs, weight, y, bias, biases > 0, layers[layer, 2])
            inputs = y
            offset += width * units + biases
            tape_offset += rows * units


@compiled("void(f4[::1], f4[::1], f4[::1], f4[::1], i8, f4, f4, f4)")
def adam_step(
    parameters: np.ndarray,
    gradient: np.ndarray,
    mean: np.ndarray,
    square: np.ndarray,
    steps: int,
    lr: float,
    scale: float,
    epsilon: float,
) -> None:
    rate = f32(lr / (1 - 0.9**steps))
    bias_correction = f32(1 / (1 - 0.999**steps))
    for index in range(parameters.size):
        g = gradient[index] * scale
        m = f32(0.9) * mean[index] + f32(0.1) * g
        v = f32(0.999) * square[index] + f32(0.001) * g * g
        # A dead unit's moments decay into subnormal numbers, which are many times slower.
        mean[index] = f32(0) if abs(m) < f32(1e-30) else m
        square[index] = f32(0) if v < f32(1e-30) else v
        parameters[index] -= rate * m / (np.sqrt(v * bias_correction) + epsilon)


@compiled("void(f4[::1], f4[::1], f4[::1], f4, f4, f4)")
def rmsprop_step(
    parameters: np.ndarray,
    gradient: np.ndarray,
    square: np.ndarray,
    lr: float,
    scale: float,
    epsilon: float,
) -> None:
    for index in range(parameters.size):
        g = gradient[index] * scale
        v = f32(0.99) * square[index] + f32(0.01) * g * g
        square[index] = f32(0) if v < f32(1e-30) else v
        parameters[index] -= lr * g / (np.sqrt(v) + epsilon)
