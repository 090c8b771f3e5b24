"""A stack of convolutions that computes each distinct window of a batch once.

A simulator's frames repeat themselves, from place to place and from one to the next. So a layer's
input is held as a table of its distinct vectors, and a grid of their row numbers. Equal windows of
that grid give equal outputs, which makes the next layer's table and grid.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rollcast.accel.cpu.kernels import RELU, activate, activation_backward
from rollcast.accel.cpu.unique_rows import scatter_add, unique_rows
from rollcast.accel.network import Encoder, Tensor

_IMAGES_PER_BLOCK = 128
"""The images that share one table. More would add few repeats, and would overflow the cache."""
_WINDOWS_PER_BLOCK = 1024
"""The windows that go into one matrix product."""


class _LayerTape(NamedTuple):
    """What one layer keeps for its backward pass."""

    inputs: np.ndarray
    windows: np.ndarray
    """For each row of `outputs`, the rows of `inputs` that it reads."""
    outputs: np.ndarray

    def patches(self, block: slice) -> np.ndarray:
        windows = self.windows[block]
        return self.inputs.take(windows, axis=0).reshape(len(windows), -1)


class _Layer:
    """One convolution over a grid of square tiles, each `tile` pixels wide and channels first."""

    def __init__(
        self, weight: Tensor, bias: Tensor, stride: int, tile: int, grid: tuple[int, ...]
    ) -> None:
        self._tensors = weight, bias
        channels_out, kernel, _, channels_in = weight.shape
        kernel = kernel // tile
        stride = stride // tile
        self._tiled_weight_shape = channels_out, kernel, tile, kernel, tile, channels_in
        positions = np.arange(math.prod(grid)).reshape(grid)
        windows = sliding_window_view(positions, (kernel, kernel))[::stride, ::stride]
        self.grid = windows.shape[:2]
        self._window_positions = windows.reshape(-1)
        self._window_area = kernel**2

    def forward(
        self, parameters: np.ndarray, table: np.ndarray, grid: np.ndarray
    ) -> tuple[_LayerTape, np.ndarray]:
        """Return the tape, whose `outputs` are the next layer's table, and that layer's grid."""
        weight, bias = self._views(parameters)
        weight = weight.reshape(len(bias), -1)
        windows, ids = unique_rows(
            grid.take(self._window_positions, axis=1).reshape(-1, self._window_area)
        )
        tape = _LayerTape(table, windows, np.empty((len(windows), len(bias)), np.float32))
        for block in _blocks(len(windows), _WINDOWS_PER_BLOCK):
            y = np.matmul(tape.patches(block), weight.T, out=tape.outputs[block])
            activate(y, bias, RELU)
        return tape, ids.reshape(len(grid), -1)

    def backward(
        self,
        parameters: np.ndarray,
        tape: _LayerTape,
        d_outputs: np.ndarray,
        d_parameters: np.ndarray,
        to_inputs: bool,
    ) -> np.ndarray:
        """Add to `d_parameters`, and return the inputs' gradient (zeros unless `to_inputs`)."""
        d_weight, d_bias = self._views(d_parameters)
        weight = self._views(parameters)[0].reshape(len(d_bias), -1)
        d_inputs = np.zeros_like(tape.inputs)
        for block in _blocks(len(d_outputs), _WINDOWS_PER_BLOCK):
            d_y = d_outputs[block]
            ids = tape.windows[block].ravel()
            activation_backward(d_y, tape.outputs[block], d_bias, RELU)
            d_weight += (d_y.T @ tape.patches(block)).reshape(d_weight.shape)
            if to_inputs:
                scatter_add(d_inputs, ids, (d_y @ weight).reshape(len(ids), -1))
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
        self._layers: list[_Layer] = []
        for conv in encoder.convs:
            self._layers.append(_Layer(next(shifted), next(shifted), conv.stride, tile, grid))
            tile = 1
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
            scatter_add(d_table, ids, d_y[block].reshape(len(ids), -1))
            for depth, layer in reversed(list(enumerate(self._layers))):
                d_table = layer.backward(
                    self._parameters, tapes[depth], d_table, d_parameters, depth > 0
                )

    def _convolve(self, images: np.ndarray, y: np.ndarray) -> tuple[list[_LayerTape], np.ndarray]:
        tiles, ids = unique_rows(_tiles(images, self._tile))
        table = np.multiply(tiles, self._encoder.scale, dtype=np.float32)
        grid = ids.reshape(len(images), -1)
        tapes = []
        for layer in self._layers:
            tape, grid = layer.forward(self._parameters, table, grid)
            tapes.append(tape)
            table = tape.outputs
        # In its default mode, `take` would write to a temporary buffer first.
        table.take(grid, axis=0, out=y.reshape(*grid.shape, -1), mode="clip")
        return tapes, grid.ravel()


def _tiles(images: np.ndarray, side: int) -> np.ndarray:
    """Cut [N, C, H, W] images into a row for each whole tile, in reading order."""
    count, channels, height, width = images.shape
    cropped = np.ascontiguousarray(images[..., : height - height % side, : width - width % side])
    # Each row of a tile is copied as one item, which is several times faster than pixel by pixel.
    tile_rows = cropped.view(f"V{side * cropped.itemsize}").reshape(
        count, channels, height // side, side, -1
    )
    tiles = np.ascontiguousarray(tile_rows.transpose(0, 2, 4, 1, 3))
    return tiles.reshape(-1, channels * side).view(images.dtype)


def _blocks(length: int, size: int) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, length, size))
