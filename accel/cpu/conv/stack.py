"""A stack of convolutions that computes each distinct window of a batch once.

A simulator's frames repeat themselves, from place to place and from one to the next. So a layer's
input is held as a table of its distinct vectors, and a grid of their row numbers. Equal windows of
that grid give equal outputs, which makes the next layer's table and grid.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rollcast.accel.cpu.conv import kernels
from rollcast.accel.cpu.conv.unique_windows import unique_windows


class _LayerTape(NamedTuple):
    """What one layer keeps for its backward pass."""

    inputs: np.ndarray
    windows: np.ndarray
    """For each row of `outputs`, the rows of `inputs` that it reads."""
    weight: np.ndarray
    outputs: np.ndarray


class _Layer:
    """One convolution over a grid of square tiles, each `tile` pixels wide and channels first."""

    def __init__(
        self, kernel: int, stride: int, tile: int, grid: tuple[int, ...], pixel_scale: float | None
    ) -> None:
        """Lay out the windows. `pixel_scale` is None for a layer that reads another's outputs."""
        self._pixel_scale = pixel_scale
        self._tile = tile
        kernel = kernel // tile
        stride = stride // tile
        positions = np.arange(math.prod(grid), dtype=np.uint32).reshape(grid)
        windows = sliding_window_view(positions, (kernel, kernel))[::stride, ::stride]
        self.grid = windows.shape[:2]
        self._window_positions = windows.reshape(-1, kernel**2).copy()

    def forward(
        self, weight: np.ndarray, bias: np.ndarray, table: np.ndarray, grid: np.ndarray
    ) -> tuple[_LayerTape, np.ndarray]:
        """Return the tape, whose `outputs` are the next layer's table, and that layer's grid."""
        windows, ids = unique_windows(grid, self._window_positions)
        matrix = np.ascontiguousarray(self._by_patch(weight)).reshape(len(weight), -1)
        bias = np.ascontiguousarray(bias)
        if self._pixel_scale is None:
            outputs = kernels.convolve_activations(table, windows, matrix, bias)
        else:
            outputs = kernels.convolve_pixels(table, self._pixel_scale, windows, matrix, bias)
        return _LayerTape(table, windows, matrix, outputs), ids

    def backward(
        self, tape: _LayerTape, d_outputs: np.ndarray, d_weight: np.ndarray, d_bias: np.ndarray
    ) -> np.ndarray | None:
        """Fill the parameters' gradients. Return the inputs', unless they are pixels."""
        d_bias[:] = 0
        kernels.relu_backward(d_outputs, tape.outputs, d_bias)
        scale = 1.0 if self._pixel_scale is None else self._pixel_scale
        by_patch = self._by_patch(d_weight)
        gradient = kernels.weight_gradient(tape.inputs, scale, tape.windows, d_outputs)
        by_patch[...] = gradient.reshape(by_patch.shape)
        if self._pixel_scale is not None:
            return None
        d_inputs = np.zeros_like(tape.inputs)
        kernels.add_table_gradient(d_inputs, tape.windows, tape.weight, d_outputs)
        return d_inputs

    def _by_patch(self, weight: np.ndarray) -> np.ndarray:
        """Return a view of an [out, in, height, width] weight, in the order of a patch."""
        sides = weight.shape[2] // self._tile, self._tile
        return weight.reshape(*weight.shape[:2], *sides, *sides).transpose(0, 2, 4, 1, 3, 5)


class ConvStack:
    """Unpadded square convolutions, each with a ReLU, from [N, C, H, W] bytes to [N, h, w, out].

    Each pass takes the layers' weights and biases in turn, and then the array to fill.
    """

    def __init__(
        self, sides: Sequence[int], layers: Sequence[tuple[int, int]], scale: float
    ) -> None:
        """Build the stack from each layer's kernel and stride. `scale` multiplies the pixels."""
        self.keeps_tape = False
        self._tapes: dict[int, Any] = {}
        """Each block's tapes for the backward pass, by the address of its outputs."""
        self._tile = math.gcd(*layers[0])  # the largest that the first layer's windows are made of
        grid = tuple(side // self._tile for side in sides)
        self._layers = [_Layer(*layers[0], self._tile, grid, scale)]
        for layer in layers[1:]:
            self._layers.append(_Layer(*layer, 1, self._layers[-1].grid, None))

    def forward(self, images: np.ndarray, *arrays: np.ndarray) -> None:
        y = arrays[-1]
        table, grid = _unique_tiles(images, self._tile)
        tapes = []
        for layer, weight, bias in zip(self._layers, arrays[::2], arrays[1::2], strict=False):
            tape, grid = layer.forward(weight, bias, table, grid)
            tapes.append(tape)
            table = tape.outputs
        # In its default mode, `take` would write to a temporary buffer first.
        table.take(grid, axis=0, out=y.reshape(*grid.shape, -1), mode="clip")
        if self.keeps_tape:
            self._tapes[y.ctypes.data] = tapes, grid

    def backward(self, y: np.ndarray, d_y: np.ndarray, *arrays: np.ndarray) -> None:
        """Fill a flat array with the gradients for the pass that gave `y`, each channels last."""
        *tensors, gradient = arrays
        tapes, ids = self._tapes.pop(y.ctypes.data)
        d_table: Any = np.zeros_like(tapes[-1].outputs)
        kernels.scatter_add(d_table, ids, np.ascontiguousarray(d_y).reshape(len(y), -1))
        parts = np.split(gradient, np.cumsum([tensor.size for tensor in tensors]))
        for depth, layer in reversed(list(enumerate(self._layers))):
            outputs, inputs, side, _ = tensors[2 * depth].shape
            d_weight = parts[2 * depth].reshape(outputs, side, side, inputs).transpose(0, 3, 1, 2)
            d_table = layer.backward(tapes[depth], d_table, d_weight, parts[2 * depth + 1])


def _unique_tiles(images: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct square tiles of [N, C, H, W] images, and each image's grid of ids."""
    pixels = np.ascontiguousarray(images).reshape(len(images), -1)
    channels, height, width = images.shape[1:]
    # Pixels are read in the largest words that no tile's edge cuts.
    word = math.gcd(side, width, 8)
    positions = _tile_positions(channels, height, width // word, side, side // word)
    table, grid = unique_windows(pixels.view(f"u{word}"), positions)
    return table.view(images.dtype), grid


@cache
def _tile_positions(
    channels: int, height: int, width: int, tile_height: int, tile_width: int
) -> np.ndarray:
    """Return a row for each whole tile, in reading order: its positions in the flat image."""
    positions = np.arange(channels * height * width, dtype=np.uint32).reshape(channels, height, -1)
    tiles = sliding_window_view(positions, (channels, tile_height, tile_width))
    return tiles[0, ::tile_height, ::tile_width].reshape(-1, tiles[0, 0, 0].size).copy()
