"""A stack of convolutions, run channels-last by torch on views of the flat buffer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollcast.accel.network import Encoder, Tensor

_CHUNK = 16
"""Images that go through the stack together: few enough for their activations to stay cached."""


class ConvStack:
    def __init__(self, encoder: Encoder, tensors: Sequence[Tensor], parameters: np.ndarray) -> None:
        self._encoder = encoder
        self._views = []
        for tensor in tensors:
            view = torch.from_numpy(parameters[tensor.start : tensor.stop].reshape(tensor.shape))
            self._views.append(view.requires_grad_())

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        chunks = self._convolve(x)
        return torch.cat([chunk.detach() for chunk in chunks]).numpy(), chunks

    def infer(self, x: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return torch.cat(self._convolve(x)).numpy()

    def backward(
        self, tape: Any, d_y: np.ndarray, d_parameters: np.ndarray, to_input: bool
    ) -> None:
        d_chunks = torch.from_numpy(np.ascontiguousarray(d_y)).split(_CHUNK)
        gradients = torch.autograd.grad(tape, self._views, d_chunks)
        torch.cat(
            [gradient.reshape(-1) for gradient in gradients], out=torch.from_numpy(d_parameters)
        )

    def _convolve(self, x: np.ndarray) -> list[torch.Tensor]:
        torch.set_num_threads(1)  # a setting of each thread; the model spreads a batch itself
        weights, biases = self._views[::2], self._views[1::2]
        # Scaling the first weight is the same as scaling the images, and far less work.
        weights = [weights[0] * self._encoder.scale, *weights[1:]]
        weights = [weight.permute(0, 3, 1, 2) for weight in weights]
        outputs = []
        for images in torch.from_numpy(np.require(x, requirements="W")).split(_CHUNK):
            y = images.to(torch.float32, memory_format=torch.channels_last)
            for conv, weight, bias in zip(self._encoder.convs, weights, biases, strict=True):
                y = torch.conv2d(y, weight, bias, conv.stride).relu_()
            outputs.append(y.permute(0, 2, 3, 1).flatten(1))
        return outputs
