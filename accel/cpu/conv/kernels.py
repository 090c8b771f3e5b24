"""One convolution's passes, over windows that are lists of rows of a table.

A window's patch is its rows side by side, times `scale`. A weight is [out, patch]. Windows are
taken a few at a time, so that what is made for a matrix product is still in the cache for it.
"""

import numpy as np

from rollcast.accel.cpu.code.loops import SQUARE
from rollcast.accel.cpu.conv.matmul import rectified_product, transpose_square
from rollcast.accel.cpu.conv.sparse import PANEL, add_sparse_product, empty_lists, list_nonzeros
from rollcast.accel.cpu.numba_cache import OPTIONS
from rollcast.runtime.installation.jit import njit

TABLE_TYPES = "u1", "i1", "f4"
_PIXEL_WINDOWS = 12
_FORWARD_WINDOWS = 32
_BACKWARD_WINDOWS = 64
_LINE_FLOATS = 16


@njit("f4[:, ::1](i8, i8)", **OPTIONS)
def _padded_zeros(rows: int, columns: int) -> np.ndarray:
    """Return rows that start on cache lines, and are padded to whole panels.

    One more line in each spreads a panel's rows over the sets of the cache.
    """
    stride = -(-columns // PANEL) * PANEL + _LINE_FLOATS
    memory = np.zeros(rows * stride + _LINE_FLOATS, np.float32)
    start = -np.int64(memory.ctypes.data) // 4 % _LINE_FLOATS
    return memory[start : start + rows * stride].reshape(rows, stride)


@njit("void(f4[:, ::1], f4[:, ::1])", **OPTIONS)
def _transpose(source: np.ndarray, target: np.ndarray) -> None:
    rows, columns = source.shape
    if rows % SQUARE or columns % SQUARE:
        for column in range(columns):
            for row in range(rows):
                target[column, row] = source[row, column]
    else:
        for column in range(0, columns, SQUARE):
            for row in range(0, rows, SQUARE):
                transpose_square(source, target, row, column)


@njit([f"void({x}[:, ::1], f4, i4[:, ::1], f4[:, ::1])" for x in TABLE_TYPES], **OPTIONS)
def _gather(table: np.ndarray, scale: float, windows: np.ndarray, patches: np.ndarray) -> None:
    width = np.uint64(table.shape[1])
    for window in range(len(windows)):
        for item in range(windows.shape[1]):
            row = windows[window, item]
            start = np.uint64(item) * width
            for column in range(width):
                patches[window, start + column] = np.float32(table[row, column]) * scale


@njit("void(f4[:, ::1], i4[:, ::1], f4[:, ::1])", **OPTIONS)
def scatter_add(table: np.ndarray, windows: np.ndarray, patches: np.ndarray) -> None:
    """Add each patch to the rows of `table` that its window lists."""
    width = np.uint64(table.shape[1])
    for window in range(len(windows)):
        for item in range(windows.shape[1]):
            row = windows[window, item]
            start = np.uint64(item) * width
            for column in range(width):
                table[row, column] += patches[window, start + column]


@njit("void(f4[:, ::1], f4[:, ::1], f4[:, ::1], f4[:, ::1])", **OPTIONS)
def _dense_layer(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, y: np.ndarray) -> None:
    """Compute a dense layer with ReLU. All types of pixel share this one copy of its long code."""
    rectified_product(x[:, : len(weight)], weight, y, bias)


@njit([f"({x}[:, ::1], f4, i4[:, ::1], f4[:, ::1], f4[::1])" for x in TABLE_TYPES[:2]], **OPTIONS)
def convolve_pixels(
    table: np.ndarray, scale: float, windows: np.ndarray, weight: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """Return each window's outputs, after ReLU."""
    channels, width = weight.shape
    outputs = np.empty((len(windows), channels), np.float32)
    patches = _padded_zeros(_PIXEL_WINDOWS, width)
    transposed = _padded_zeros(width, channels)
    _transpose(weight, transposed)
    for first in range(0, len(windows), _PIXEL_WINDOWS):
        block = slice(first, first + _PIXEL_WINDOWS)
        _gather(table, scale, windows[block], patches)
        _dense_layer(patches, transposed, bias.reshape(1, channels), outputs[block])
    return outputs


@njit("(f4[:, ::1], i4[:, ::1], f4[:, ::1], f4[::1])", **OPTIONS)
def convolve_activations(
    table: np.ndarray, windows: np.ndarray, weight: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """Like `convolve_pixels`, for a table with many zeros. It makes no patches."""
    channels, width = weight.shape
    depth = table.shape[1]
    outputs = np.empty((len(windows), channels), np.float32)
    sums = _padded_zeros(_FORWARD_WINDOWS, channels)
    transposed = _padded_zeros(width, channels)
    _transpose(weight, transposed)
    nonzeros = empty_lists(len(table), depth)
    listed = 0
    for first in range(0, len(windows), _FORWARD_WINDOWS):
        block = windows[first : first + _FORWARD_WINDOWS]
        # Rows are listed just before their first use, which brings them into the cache.
        needed = max(listed, block.max() + 1)
        list_nonzeros(table[listed:needed], nonzeros[listed:needed])
        listed = needed
        for item in range(block.shape[1]):
            add_sparse_product(table, nonzeros, block[:, item], transposed[item * depth :], sums)
        for window in range(len(block)):
            for channel in range(channels):
                value = sums[window, channel] + bias[channel]
                outputs[np.uint64(first + window), channel] = np.float32(0) if value < 0 else value
                sums[window, channel] = 0
    return outputs


@njit("void(f4[:, ::1], f4[:, ::1], f4[::1])", **OPTIONS)
def relu_backward(d_outputs: np.ndarray, outputs: np.ndarray, d_bias: np.ndarray) -> None:
    """Backpropagate `d_outputs` through ReLU in place, and add its rows to `d_bias`."""
    for row in range(len(outputs)):
        for channel in range(len(d_bias)):
            gradient = d_outputs[row, channel]
            gradient = gradient if outputs[row, channel] > 0 else np.float32(0)
            d_outputs[row, channel] = gradient
            d_bias[channel] += gradient


@njit([f"({x}[:, ::1], f4, i4[:, ::1], f4[:, ::1])" for x in TABLE_TYPES], **OPTIONS)
def weight_gradient(
    table: np.ndarray, scale: float, windows: np.ndarray, d_outputs: np.ndarray
) -> np.ndarray:
    width = windows.shape[1] * table.shape[1]
    channels = np.arange(d_outputs.shape[1], dtype=np.int32)
    d_weight = _padded_zeros(len(channels), width)
    patches = _padded_zeros(_BACKWARD_WINDOWS, width)
    for first in range(0, len(windows), _BACKWARD_WINDOWS):
        block = slice(first, first + _BACKWARD_WINDOWS)
        _gather(table, scale, windows[block], patches)
        by_channel = np.empty(d_outputs[block].T.shape, np.float32)
        _transpose(d_outputs[block], by_channel)
        nonzeros = empty_lists(*by_channel.shape)
        list_nonzeros(by_channel, nonzeros)
        add_sparse_product(by_channel, nonzeros, channels, patches, d_weight)
    return d_weight[:, :width]


@njit("void(f4[:, ::1], i4[:, ::1], f4[:, ::1], f4[:, ::1])", **OPTIONS)
def add_table_gradient(
    d_table: np.ndarray, windows: np.ndarray, weight: np.ndarray, d_outputs: np.ndarray
) -> None:
    """Add the gradient of a layer's input to `d_table`."""
    channels, width = weight.shape
    rows = np.arange(_BACKWARD_WINDOWS, dtype=np.int32)
    d_patches = _padded_zeros(_BACKWARD_WINDOWS, width)
    nonzeros = empty_lists(_BACKWARD_WINDOWS, channels)
    padded = _padded_zeros(channels, width)
    for channel in range(channels):
        for column in range(width):
            padded[channel, column] = weight[channel, column]
    for first in range(0, len(windows), _BACKWARD_WINDOWS):
        d_block = d_outputs[first : first + _BACKWARD_WINDOWS]
        d_patches.ravel().fill(0)
        list_nonzeros(d_block, nonzeros)
        add_sparse_product(d_block, nonzeros, rows[: len(d_block)], padded, d_patches)
        scatter_add(d_table, windows[first : first + _BACKWARD_WINDOWS], d_patches)
