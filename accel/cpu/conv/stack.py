"""A stack of convolutions that computes each distinct window of a batch once.

A simulator's frames repeat themselves, from place to place and from one to the next. So a layer's
input is held as a table of its distinct vectors, and a grid of their row numbers. Equal windows of
that grid give equal outputs, which makes the next layer's table and grid.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rollcast.accel.cpu.conv import kernels
from rollcast.accel.cpu.conv.unique_windows import unique_windows
from rollcast.accel.network import Encoder, Tensor

_IMAGES_PER_BLOCK = 128
"""The images that share one table. More would add few repeats, and would overflow the cache."""
_TABLE_TYPES = [np.dtype(name) for name in kernels.TABLE_TYPES]


class _LayerTape(NamedTuple):
    """What one layer keeps for its backward pass."""

    inputs: np.ndarray
    windows: np.ndarray
    """For each row of `outputs`, the rows of `inputs` that it reads."""
    outputs: np.ndarray


class _Layer:
    """One convolution over a grid of square tiles, each `tile` pixels wide and channels first."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        stride: int,
        tile: int,
        grid: tuple[int, ...],
        pixel_scale: float | None,
    ) -> None:
        """`pixel_scale` is None for a layer that reads another's outputs."""
        self._tensors = weight, bias
        self._pixel_scale = pixel_scale
        channels_out, kernel, _, channels_in = weight.shape
        kernel = kernel // tile
        stride = stride // tile
        self._tiled_weight_shape = channels_out, kernel, tile, kernel, tile, channels_in
        positions = np.arange(math.prod(grid), dtype=np.uint32).reshape(grid)
        windows = sliding_window_view(positions, (kernel, kernel))[::stride, ::stride]
        self.grid = windows.shape[:2]
        self._window_positions = windows.reshape(-1, kernel**2).copy()

    def forward(
        self, parameters: np.ndarray, table: np.ndarray, grid: np.ndarray
    ) -> tuple[_LayerTape, np.ndarray]:
        """Return the tape, whose `outputs` are the next layer's table, and that layer's grid."""
        weight, bias = self._views(parameters)
        windows, ids = unique_windows(grid, self._window_positions)
        if self._pixel_scale is None:
            outputs = kernels.convolve_activations(table, windows, _matrix(weight), bias)
        else:
            scale = self._pixel_scale
            outputs = kernels.convolve_pixels(table, scale, windows, _matrix(weight), bias)
        return _LayerTape(table, windows, outputs), ids

    def backward_to_parameters(
        self, tape: _LayerTape, d_outputs: np.ndarray, d_parameters: np.ndarray
    ) -> None:
        """Take `d_outputs` back through ReLU in place, and add to `d_parameters`."""
        d_weight, d_bias = self._views(d_parameters)
        kernels.relu_backward(d_outputs, tape.outputs, d_bias)
        scale = 1.0 if self._pixel_scale is None else self._pixel_scale
        gradient = kernels.weight_gradient(tape.inputs, scale, tape.windows, d_outputs)
        d_weight += gradient.reshape(d_weight.shape)

    def backward_to_inputs(
        self, parameters: np.ndarray, tape: _LayerTape, d_outputs: np.ndarray
    ) -> np.ndarray:
        """Return the inputs' gradient, from the `d_outputs` that `backward_to_parameters` left."""
        d_inputs = np.zeros_like(tape.inputs)
        weight = _matrix(self._views(parameters)[0])
        kernels.add_table_gradient(d_inputs, tape.windows, weight, d_outputs)
        return d_inputs

    def _views(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight, in the order of a patch, and the bias."""
        weight, bias = (parameters[tensor.start : tensor.stop] for tensor in self._tensors)
        return weight.reshape(self._tiled_weight_shape).transpose(0, 1, 3, 5, 2, 4), bias


class ConvStack:
    """An encoder's convolutions, from [N, C, H, W] images to flat features."""

    def __init__(self, encoder: Encoder, tensors: Sequence[Tensor], parameters: np.ndarray) -> None:
        start = tensors[0].start
        self._encoder = encoder
        self._parameters = parameters[start : tensors[-1].stop]
        shifted = (tensor._replace(start=tensor.start - start) for tensor in tensors)
        # The largest tiles that the first layer's windows are made of.
        self._tile = math.gcd(encoder.convs[0].kernel, encoder.convs[0].stride)
        tile = self._tile
        grid = tuple(side // tile for side in encoder.shape[1:])
        scale: float | None = encoder.scale
        self._layers: list[_Layer] = []
        for conv in encoder.convs:
            weight = next(shifted)
            bias = next(shifted)
            self._layers.append(_Layer(weight, bias, conv.stride, tile, grid, scale))
            tile = 1
            scale = None
            grid = self._layers[-1].grid

    def infer(self, x: np.ndarray) -> np.ndarray:
        y = np.empty((len(x), self._encoder.flat_size), np.float32)
        for block in _blocks(len(x), _IMAGES_PER_BLOCK):
            self._convolve(x[block], y[block])
        return y

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        y = np.empty((len(x), self._encoder.flat_size), np.float32)
        return y, [
            self._convolve(x[block], y[block]) for block in _blocks(len(x), _IMAGES_PER_BLOCK)
        ]

    def backward(
        self, tape: Any, d_y: np.ndarray, d_parameters: np.ndarray, to_input: bool
    ) -> None:
        d_parameters[:] = 0
        d_y = np.require(d_y, np.float32, ["C", "W"])
        for block, (tapes, ids) in zip(_blocks(len(d_y), _IMAGES_PER_BLOCK), tape, strict=True):
            d_table = np.zeros_like(tapes[-1].outputs)
            kernels.scatter_add(d_table, ids, d_y[block])
            for depth, layer in reversed(list(enumerate(self._layers))):
                layer.backward_to_parameters(tapes[depth], d_table, d_parameters)
                if depth > 0:
                    d_table = layer.backward_to_inputs(self._parameters, tapes[depth], d_table)

    def _convolve(self, images: np.ndarray, y: np.ndarray) -> tuple[list[_LayerTape], np.ndarray]:
        table, grid = _unique_tiles(images, self._tile)
        tapes = []
        for layer in self._layers:
            tape, grid = layer.forward(self._parameters, table, grid)
            tapes.append(tape)
            table = tape.outputs
        # In its default mode, `take` would write to a temporary buffer first.
        table.take(grid, axis=0, out=y.reshape(*grid.shape, -1), mode="clip")
        return tapes, grid


def _unique_tiles(images: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct square tiles of [N, C, H, W] images, and each image's grid of ids."""
    dtype = images.dtype if images.dtype in _TABLE_TYPES else np.dtype(np.float32)
    pixels = np.ascontiguousarray(images, dtype).reshape(len(images), -1)
    channels, height, width = images.shape[1:]
    # Pixels are read in the largest words that no tile's edge cuts.
    word = math.gcd(side, width, 8 // dtype.itemsize)
    positions = _tile_positions(channels, height, width // word, side, side // word)
    table, grid = unique_windows(pixels.view(f"u{word * dtype.itemsize}"), positions)
    return table.view(dtype), grid


@cache
def _tile_positions(
    channels: int, height: int, width: int, tile_height: int, tile_width: int
) -> np.ndarray:
    """Return a row for each whole tile, in reading order: its positions in the flat image."""
    positions = np.arange(channels * height * width, dtype=np.uint32).reshape(channels, height, -1)
    tiles = sliding_window_view(positions, (channels, tile_height, tile_width))
    return tiles[0, ::tile_height, ::tile_width].reshape(-1, tiles[0, 0, 0].size).copy()


def _matrix(weight: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(weight).reshape(len(weight), -1)


def _blocks(length: int, size: int) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, length, size))
