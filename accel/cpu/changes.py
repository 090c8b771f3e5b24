"""A first convolution that visits only the pixels in which images differ from a reference.

Convolution is linear, so conv(image) = conv(reference) + conv(image - reference). Against a
still background the difference is nearly all zeros, and the result is the same for far less work.
"""

from typing import Any

import numpy as np
import torch
from numba import njit

from rollcast.accel.cpu.kernels import OPTIONS

_WORTHWHILE_SHARE = 0.1
"""With more of their pixels changed than this, images are better convolved whole."""


def mostly_still(images: np.ndarray) -> bool:
    """Judge [N, C, H, W] images against the first of them, by a few others."""
    if images.dtype not in (np.uint8, np.int8) or len(images) < 2:
        return False
    sample = images[1 :: max(1, len(images) // 8)]
    return bool(np.count_nonzero(sample != images[0]) < _WORTHWHILE_SHARE * sample.size)


class ConvolveChanges(torch.autograd.Function):
    """`base` is the reference's [1, H', W', out] convolution, `weight` is [C, k, k, out]."""

    @staticmethod
    def forward(
        context: Any,
        base: torch.Tensor,
        weight: torch.Tensor,
        images: np.ndarray,
        reference: np.ndarray,
        stride: int,
    ) -> torch.Tensor:
        images, reference = (np.require(x, None, ["C", "W"]) for x in (images, reference))
        context.changes = images, reference, np.flatnonzero(images != reference), stride
        context.weight_shape = weight.shape
        y = np.repeat(base.detach().numpy(), len(images), axis=0)
        _visit(*context.changes, weight.detach().numpy(), y, False)
        return torch.from_numpy(y)

    @staticmethod
    def backward(context: Any, *d_outputs: torch.Tensor) -> tuple[Any, ...]:
        d_y, d_weight = d_outputs[0].contiguous(), torch.zeros(context.weight_shape)
        _visit(*context.changes, d_weight.numpy(), d_y.numpy(), True)
        return d_y.sum(0, keepdim=True), d_weight, None, None, None


_VISIT = "void({0}[:, :, :, ::1], {0}[:, :, ::1], i8[::1], i8, {1}, {1}, b1)"


@njit([_VISIT.format(pixel, "f4[:, :, :, ::1]") for pixel in ("u1", "i1")], **OPTIONS)
def _visit(
    images: np.ndarray,
    reference: np.ndarray,
    changed: np.ndarray,
    stride: int,
    weight: np.ndarray,
    y: np.ndarray,
    backward: bool,
) -> None:
    """Add each change times `weight` to `y` or, going backward, times `y` to `weight`."""
    _, channels, height, width = images.shape
    size = weight.shape[1]
    for index in changed:
        rest, column = divmod(index, width)
        rest, row = divmod(rest, height)
        image, channel = divmod(rest, channels)
        change = np.float32(images[image, channel, row, column]) - reference[channel, row, column]
        for out_row in range(
            max(0, (row - size) // stride + 1), min(y.shape[1], row // stride + 1)
        ):
            first = max(0, (column - size) // stride + 1)
            for out_column in range(first, min(y.shape[2], column // stride + 1)):
                taps = weight[channel, row - out_row * stride, column - out_column * stride]
                outputs = y[image, out_row, out_column]
                source, target = (outputs, taps) if backward else (taps, outputs)
                for out in range(source.size):
                    target[out] += change * source[out]
