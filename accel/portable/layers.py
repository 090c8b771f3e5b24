"""Stacks of dense layers and of convolutions, on a device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollcast.accel.network import Dense, Encoder
from rollcast.accel.portable.runtime import Buffer, Runtime

_ACTIVATIONS = {"linear": 0, "tanh": 1, "relu": 2}


class Matrix(NamedTuple):
    """A row-major matrix on the device."""

    buffer: Buffer
    rows: int
    width: int


class DenseLayers:
    """A stack of dense layers whose weights are on the device."""

    def __init__(
        self, runtime: Runtime, layers: Sequence[Dense], weights: Buffer, base: int, start: int
    ) -> None:
        """`base` is the network's offset in `weights`, and `start` these layers' in the network."""
        self._runtime = runtime
        self._layers = layers
        self._weights = weights
        self._base = base
        self._start = start

    def forward(self, x: Matrix) -> list[Matrix]:
        """Return the tape: the input, and then each layer's output."""
        tape = [x]
        offset = self._base + self._start
        for layer in self._layers:
            inputs, rows, width = tape[-1]
            units = layer.units
            tape.append(Matrix(self._runtime.empty(rows * units), rows, units))
            bias_and_activation = int(layer.bias), _ACTIVATIONS[layer.activation]
            weight = (self._weights, offset, units, 1)
            out = (tape[-1].buffer, 0, rows, units, width)
            self._runtime.tiled(
                "product", rows, units, inputs, width, 1, *weight, *bias_and_activation, *out
            )
            offset += (width + layer.bias) * units
        return tape

    def backward(self, tape: list[Matrix], d_y: Buffer, gradient: Buffer, to_input: bool) -> Buffer:
        """Write these layers' part of `gradient`. Return the input's gradient if `to_input`.

        `d_y` is overwritten.
        """
        runtime = self._runtime
        pairs = list(zip(self._layers, tape, strict=False))
        offset = self._start + sum((x.width + layer.bias) * layer.units for layer, x in pairs)
        for index, (layer, (x, rows, width)) in reversed(list(enumerate(pairs))):
            units = layer.units
            offset -= (width + layer.bias) * units
            if activation := _ACTIVATIONS[layer.activation]:
                runtime.for_each(
                    "activation_backward", rows * units, d_y, tape[index + 1].buffer, activation
                )
            if layer.bias:
                runtime.for_each("sum_rows", units, d_y, rows, gradient, offset + width * units)
            operands = x, 1, width, d_y, 0, units, 1, 0, 0
            runtime.tiled("product", width, units, *operands, gradient, offset, width, units, rows)
            if index or to_input:
                operands = d_y, units, 1, self._weights, self._base + offset, 1, units, 0, 0
                d_y = runtime.empty(rows * width)
                runtime.tiled("product", rows, width, *operands, d_y, 0, rows, width, units)
        return d_y


def convolve(
    runtime: Runtime, encoder: Encoder, weights: Buffer, offset: int, images: np.ndarray
) -> Matrix:
    """Run an encoder's convolutions, whose weights start at `offset`, on [N, C, H, W] images."""
    is_bytes = images.dtype in (np.uint8, np.int8)
    count, channels, height, width = images.shape
    pixels = runtime.send(images, images.dtype if is_bytes else np.float32)
    x = runtime.empty(images.size)
    pixel_format = int(not is_bytes), int(images.dtype == np.int8), float(encoder.scale)
    runtime.for_each("read_pixels", images.size, pixels, *pixel_format, x, channels, height * width)
    for conv in encoder.convs:
        out_height, out_width = ((n - conv.kernel) // conv.stride + 1 for n in (height, width))
        rows = count * out_height * out_width
        window = (weights, offset, conv.kernel, conv.stride)
        y = runtime.empty(rows * conv.channels)
        image = x, height, width, channels
        runtime.tiled("convolve", rows, conv.channels, *image, *window, y, count, conv.channels)
        offset += (conv.kernel**2 * channels + 1) * conv.channels
        x = y
        channels = conv.channels
        height = out_height
        width = out_width
    return Matrix(x, count, encoder.flat_size)
