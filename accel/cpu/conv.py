"""A stack of convolutions, run channels-last by torch on views of the flat buffer."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from rollcast.accel.cpu.changes import ConvolveChanges, mostly_still
from rollcast.accel.cpu.torch_bridge import as_tensor, differentiate, views
from rollcast.accel.network import Encoder, Tensor

_CHUNK = 64
"""Images that go through the stack together: few enough for their activations to stay cached."""


class ConvStack:
    def __init__(self, encoder: Encoder, tensors: Sequence[Tensor], parameters: np.ndarray) -> None:
        self._encoder = encoder
        self._views = views(tensors, parameters)

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        chunks = self._convolve(x)
        return torch.cat([chunk.detach() for chunk in chunks]).numpy(), chunks

    def infer(self, x: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return torch.cat(self._convolve(x)).numpy()

    def backward(
        self, tape: Any, d_y: np.ndarray, d_parameters: np.ndarray, to_input: bool
    ) -> None:
        d_chunks = as_tensor(d_y).split(_CHUNK)
        differentiate(tape, d_chunks, self._views, d_parameters)

    def _convolve(self, x: np.ndarray) -> list[torch.Tensor]:
        weights = [weight.permute(0, 3, 1, 2) for weight in self._views[::2]]
        strides = [conv.stride for conv in self._encoder.convs]
        first, *rest = zip(weights, self._views[1::2], strides, strict=True)
        enter = self._first_layer(x, *first)
        outputs = []
        for start in range(0, len(x), _CHUNK):
            y = enter(x[start : start + _CHUNK])
            for weight, bias, stride in rest:
                y = torch.conv2d(y, weight, bias, stride).relu_()
            outputs.append(y.permute(0, 2, 3, 1).flatten(1))
        return outputs

    def _first_layer(
        self, x: np.ndarray, weight: torch.Tensor, bias: torch.Tensor, stride: int
    ) -> Callable[[np.ndarray], torch.Tensor]:
        weight = weight * self._encoder.scale  # the same as scaling the images, for less work

        def whole(images: np.ndarray) -> torch.Tensor:
            pixels = as_tensor(images)
            return torch.conv2d(
                pixels.to(torch.float32, memory_format=torch.channels_last), weight, bias, stride
            )

        if not mostly_still(x):
            return lambda images: whole(images).relu_()
        base, taps = whole(x[:1]).permute(0, 2, 3, 1), weight.permute(1, 2, 3, 0).contiguous()
        return lambda images: (
            ConvolveChanges.apply(base, taps, images, x[0], stride).relu_().permute(0, 3, 1, 2)
        )
