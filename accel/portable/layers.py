"""Stacks of dense layers and of convolutions, on a device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollcast.accel.network import Dense, Encoder
from rollcast.accel.portable.runtime import Buffer, Runtime

_ACTIVATIONS = {"linear": 0, "tanh": 1, "relu": 2}


class Matrix(NamedTuple):
    buffer: Buffer
    rows: int
    width: int


class DenseLayers:
    def __init__(
        self, runtime: Runtime, layers: Sequence[Dense], weights: Buffer, base: int, start: int
    ) -> None:
        """The network begins at `base` in `weights`, and these layers at `start` in the network."""
        self._runtime = runtime
        self._layers = layers
        self._weights = weights
        self._base = base
        self._start = start

    def forward(self, x: Matrix) -> list[Matrix]:
        """Return the input, and then each layer's output."""
        tape = [x]
        at = self._base + self._start
        for layer in self._layers:
            inputs, rows, width = tape[-1]
            units = layer.units
            tape.append(Matrix(self._runtime.empty(rows * units), rows, units))
            finish = int(layer.bias), _ACTIVATIONS[layer.activation]
            weight = (self._weights, at, units, 1)
            out = (tape[-1].buffer, 0, rows, units, width)
            self._runtime.tiled("product", rows, units, inputs, width, 1, *weight, *finish, *out)
            at += (width + layer.bias) * units
        return tape

    def backward(self, tape: list[Matrix], d_y: Buffer, gradient: Buffer, to_input: bool) -> Buffer:
        """Write these layers' part of `gradient`, use up `d_y`, and return the input's if asked."""
        run = self._runtime
        pairs = list(zip(self._layers, tape, strict=False))
        at = self._start + sum((x.width + layer.bias) * layer.units for layer, x in pairs)
        for index, (layer, (x, rows, width)) in reversed(list(enumerate(pairs))):
            units = layer.units
            at -= (width + layer.bias) * units
            if activation := _ACTIVATIONS[layer.activation]:
                run.for_each("deactivate", rows * units, d_y, tape[index + 1].buffer, activation)
            if layer.bias:
                run.for_each("sum_rows", units, d_y, rows, gradient, at + width * units)
            factors = x, 1, width, d_y, 0, units, 1, 0, 0
            run.tiled("product", width, units, *factors, gradient, at, width, units, rows)
            if index or to_input:
                factors = d_y, units, 1, self._weights, self._base + at, 1, units, 0, 0
                d_y = run.empty(rows * width)
                run.tiled("product", rows, width, *factors, d_y, 0, rows, width, units)
        return d_y


def convolve(
    run: Runtime, encoder: Encoder, weights: Buffer, at: int, images: np.ndarray
) -> Matrix:
    is_bytes = images.dtype in (np.uint8, np.int8)
    count, channels, height, width = images.shape
    pixels = run.send(images, images.dtype if is_bytes else np.float32)
    x = run.empty(images.size)
    kind = int(not is_bytes), int(images.dtype == np.int8), float(encoder.scale)
    run.for_each("read_pixels", images.size, pixels, *kind, x, channels, height * width)
    for conv in encoder.convs:
        down, across = ((n - conv.kernel) // conv.stride + 1 for n in (height, width))
        rows = count * down * across
        window = (weights, at, conv.kernel, conv.stride)
        y = run.empty(rows * conv.channels)
        image = x, height, width, channels
        run.tiled("convolve", rows, conv.channels, *image, *window, y, count, conv.channels)
        at += (conv.kernel**2 * channels + 1) * conv.channels
        x = y
        channels = conv.channels
        height = down
        width = across
    return Matrix(x, count, encoder.flat_size)
