"""Numba kernels on the flat parameter buffer, compiled on first import and cached on disk.

A stack of dense layers is given by `layers`, a row (inputs, units, activation, biases) for each.
Its tape holds each layer's [N, units] output in turn. Rows go through the whole stack a block at a
time, so that activations stay cached between the matrix product and the work that follows it.

BLAS repacks a large product's operands, but reads a small one's where they lie. That is up to twice
as quick if the right operand starts on a cache line and is not transposed, so small weights are
first copied into that form.
"""

from typing import Any

import numpy as np
from numba import njit

LINEAR = 0
TANH = 1
RELU = 2
_SMALL_STACK = 32_768  # parameters
_CACHE_LINE = 64

# Only some fastmath flags are set, because NaN must propagate for the learner to detect it.
OPTIONS: dict[str, Any] = {
    "cache": True,
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "nsz", "reassoc"},
}
f32 = np.float32


@njit(inline="always", **OPTIONS)
def _tanh(x: Any) -> Any:
    """Approximate tanh within 4e-7 by a rational function. Unlike libm's, it vectorises."""
    x = f32(8) if x > f32(8) else x
    x = f32(-8) if x < f32(-8) else x
    z = x * x
    p = f32(3.574383231e-03) + z * (f32(2.194033632e-05) + z * f32(1.529430997e-08))
    q = f32(2.617506672e-02) + z * (f32(3.415835327e-04) + z * f32(8.548411789e-07))
    p = f32(1) + z * (f32(1.344685324e-01) + z * p)
    q = f32(1) + z * (f32(4.678018256e-01) + z * q)
    return x * p / q


@njit("f4[::1](i8)", **OPTIONS)
def _aligned(size: int) -> np.ndarray:
    """Return an uninitialised array that starts on a cache line."""
    padded = np.empty(size + _CACHE_LINE // 4, np.float32)
    start = -np.int64(padded.ctypes.data) % _CACHE_LINE // 4
    return padded[start : start + size]


@njit("f4[::1](f4[::1])", **OPTIONS)
def _aligned_copy(values: np.ndarray) -> np.ndarray:
    copy = _aligned(values.size)
    for index in range(values.size):
        copy[index] = values[index]
    return copy


@njit("f4[::1](f4[::1], i8[:, ::1])", **OPTIONS)
def _transposed(parameters: np.ndarray, layers: np.ndarray) -> np.ndarray:
    """Return a buffer that has each layer's weight, at its usual offset, as [units, inputs]."""
    transposed = _aligned(parameters.size)
    offset = 0
    for layer in range(layers.shape[0]):
        width = layers[layer, 0]
        units = layers[layer, 1]
        weight = parameters[offset : offset + width * units].reshape(width, units)
        target = transposed[offset : offset + width * units].reshape(units, width)
        for unit in range(units):
            for source in range(width):
                target[unit, source] = weight[source, unit]
        offset += width * units + layers[layer, 3]
    return transposed


@njit("void(f4[:, ::1], f4[::1], i8)", **OPTIONS)
def activate(y: np.ndarray, bias: np.ndarray, activation: int) -> None:
    """Add the bias to each row of `y` and apply the activation, in place."""
    for row in range(y.shape[0]):
        values = y[row]
        if activation == TANH:
            for unit in range(values.size):
                values[unit] = _tanh(values[unit] + bias[unit])
        elif activation == RELU:
            for unit in range(values.size):
                value = values[unit] + bias[unit]
                values[unit] = f32(0) if value < f32(0) else value
        else:
            for unit in range(values.size):
                values[unit] += bias[unit]


@njit("void(f4[:, ::1], f4[:, ::1], f4[::1], i8)", **OPTIONS)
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


@njit(inline="always", **OPTIONS)
def _block_rows(parameters: Any) -> int:
    """Return the rows in a block. BLAS repacks large weights for each, so those get large ones."""
    return 128 if parameters.size < _SMALL_STACK else 1024


@njit(inline="always", **OPTIONS)
def _worth_copying(parameters: Any, rows: int) -> bool:
    return parameters.size < _SMALL_STACK and rows >= _block_rows(parameters)


@njit("void(f4[::1], i8[:, ::1], f4[:, ::1], f4[::1])", **OPTIONS)
def dense_forward(
    parameters: np.ndarray, layers: np.ndarray, x: np.ndarray, tape: np.ndarray
) -> None:
    """Fill `tape` with every layer's output."""
    rows = x.shape[0]
    block = _block_rows(parameters)
    if _worth_copying(parameters, rows):
        parameters = _aligned_copy(parameters)
    for first in range(0, rows, block):
        inputs = x[first : first + block]
        offset = 0
        tape_offset = 0
        for layer in range(layers.shape[0]):
            width = layers[layer, 0]
            units = layers[layer, 1]
            biases = layers[layer, 3]
            weight = parameters[offset : offset + width * units].reshape(width, units)
            offset += width * units
            y = tape[tape_offset : tape_offset + rows * units].reshape(rows, units)[
                first : first + block
            ]
            np.dot(inputs, weight, y)
            bias = parameters[offset : offset + units] if biases else np.zeros(units, np.float32)
            activate(y, bias, layers[layer, 2])
            inputs = y
            offset += biases
            tape_offset += rows * units


@njit("void(f4[::1], i8[:, ::1], f4[:, ::1], f4[::1], f4[:, ::1], f4[::1], f4[:, ::1])", **OPTIONS)
def dense_backward(
    parameters: np.ndarray,
    layers: np.ndarray,
    x: np.ndarray,
    tape: np.ndarray,
    d_output: np.ndarray,
    d_parameters: np.ndarray,
    d_x: np.ndarray,
) -> None:
    """Overwrite `d_parameters`, and `d_x` unless it has no rows."""
    rows = x.shape[0]
    block = _block_rows(parameters)
    transpose = _worth_copying(parameters, rows)
    weights = _transposed(parameters, layers) if transpose else parameters
    for first in range(0, rows, block):
        last = min(first + block, rows)
        d_y = d_output[first:last].copy()
        offset = parameters.size
        tape_offset = tape.size
        for layer in range(layers.shape[0] - 1, -1, -1):
            width = layers[layer, 0]
            units = layers[layer, 1]
            biases = layers[layer, 3]
            offset -= biases + width * units
            tape_offset -= rows * units
            y = tape[tape_offset : tape_offset + rows * units].reshape(rows, units)[first:last]
            inputs = x[first:last]
            if layer:
                inputs = tape[tape_offset - rows * width : tape_offset].reshape(rows, width)[
                    first:last
                ]

            d_weight = d_parameters[offset : offset + width * units]
            d_bias = d_parameters[offset + width * units : offset + width * units + units]
            if not biases:
                d_bias = np.zeros(units, np.float32)
            elif first == 0:
                for unit in range(units):
                    d_bias[unit] = 0
            activation_backward(d_y, y, d_bias, layers[layer, 2])
            part = np.empty_like(d_weight) if first else d_weight
            np.dot(inputs.T, d_y, part.reshape(width, units))
            if first:
                for index in range(part.size):
                    d_weight[index] += part[index]

            if layer or d_x.shape[0]:
                d_inputs = _aligned(inputs.size).reshape(inputs.shape) if layer else d_x[first:last]
                weight = weights[offset : offset + width * units]
                if transpose:
                    np.dot(d_y, weight.reshape(units, width), d_inputs)
                else:
                    np.dot(d_y, weight.reshape(width, units).T, d_inputs)
                d_y = d_inputs


@njit("void(f4[::1], f4[::1], f4[::1], f4[::1], i8, f4, f4, f4)", **OPTIONS)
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


@njit("void(f4[::1], f4[::1], f4[::1], f4, f4, f4)", **OPTIONS)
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
