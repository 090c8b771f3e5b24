"""A `Model` that runs in torch, on a device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollcast.accel.backend import Arrays
from rollcast.accel.cuda.memory import TorchMemory
from rollcast.accel.torch_network import Tensors, TorchNetwork


def to_device(memory: TorchMemory, inputs: Arrays) -> list[torch.Tensor]:
    """Copy arrays to the device. Bytes and booleans keep their type, and others become float32."""
    kinds = (x.dtype if x.dtype.itemsize == 1 else np.float32 for x in inputs)
    return [memory.send(x, kind).view(x.shape) for x, kind in zip(inputs, kinds, strict=True)]


def to_host(memory: TorchMemory, tensors: Tensors) -> list[np.ndarray]:
    return [memory.fetch(y.detach().reshape(-1), tuple(y.shape)) for y in tensors]


class TorchModel:
    def __init__(self, memory: TorchMemory, function: TorchNetwork, parameters: np.ndarray) -> None:
        function.network.check(parameters)
        self._memory = memory
        self._function = function
        self._parameters = parameters
        buffer, offset = memory.mirror(parameters)
        self.flat = buffer[offset : offset + parameters.size]

    def infer(self, inputs: Arrays) -> Arrays:
        with torch.no_grad():
            return to_host(self._memory, self._function(self.flat, to_device(self._memory, inputs)))

    def forward(self, inputs: Arrays) -> tuple[Arrays, Any]:
        network = self._function.network
        flat = self.flat.detach()
        xs = to_device(self._memory, inputs)
        vectors = [None if e.convs else x for e, x in zip(network.encoders, xs, strict=False)]
        for leaf in (flat, *(x for x in vectors if x is not None)):
            leaf.requires_grad_()
        outputs = self._function(flat, xs)
        return to_host(self._memory, outputs), (flat, vectors, outputs[: len(network.heads)])

    def backward(
        self, tape: Any, d_outputs: Arrays, *, to_inputs: bool = False
    ) -> tuple[np.ndarray, Sequence[np.ndarray | None]]:
        flat, vectors, outputs = tape
        wanted = [flat, *(x for x in vectors if to_inputs and x is not None)]
        d_ys = to_device(self._memory, d_outputs)
        gradients = torch.autograd.grad(outputs, wanted, d_ys, materialize_grads=True)
        d_parameters, *d_vectors = to_host(self._memory, gradients)
        if not to_inputs:
            return d_parameters, []
        return d_parameters, [None if x is None else d_vectors.pop(0) for x in vectors]
