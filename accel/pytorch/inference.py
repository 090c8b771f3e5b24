"""Runs a network for a policy, in torch on a device, as a graph where the device has them."""

from typing import Any, NoReturn

import numpy as np
import torch

from rollcast.accel.backend import Arrays, DeviceError
from rollcast.accel.network import Network
from rollcast.accel.pytorch import flat
from rollcast.accel.pytorch.device import TorchDevice
from rollcast.accel.pytorch.network import TorchNetwork


class SharedNetwork:
    """A network's modules and graphs, which every version of its weights is copied into."""

    def __init__(self, network: Network, device: TorchDevice) -> None:
        self.network = network
        self.device = device
        with device.seeded(0):
            self._module = TorchNetwork(network).to(device.device).eval()
        self._parameters = torch.empty(network.size, device=device.device)
        flat.bind(flat.trainable([self._module]), self._parameters)
        self._outputs: dict[Any, list[torch.Tensor]] = {}

    @torch.no_grad()
    def infer(self, parameters: torch.Tensor, inputs: Arrays) -> Arrays:
        device = self.device
        self._parameters.copy_(parameters)
        inputs = [x if x.itemsize == 1 else x.astype(np.float32, copy=False) for x in inputs]
        key = tuple((x.shape, x.dtype) for x in inputs)
        tensors = [device.keep((key, n), device.upload(x)) for n, x in enumerate(inputs)]

        def work() -> None:
            outputs = self._module(tensors)
            if key not in self._outputs:
                self._outputs[key] = outputs
            for kept, output in zip(self._outputs[key], outputs, strict=True):
                kept.copy_(output)

        device.graphs.run(key, work)
        return [device.download(output).copy() for output in self._outputs[key]]


class InferenceModel:
    """One version of a network's weights."""

    def __init__(self, shared: SharedNetwork, parameters: np.ndarray) -> None:
        shared.network.check(parameters)
        self._shared = shared
        self._parameters = shared.device.upload(parameters)

    def infer(self, inputs: Arrays) -> Arrays:
        return self._shared.infer(self._parameters, inputs)

    def forward(self, inputs: Arrays) -> NoReturn:
        raise DeviceError("This model only acts. On this device, agents learn in torch.")

    def backward(self, tape: Any, d_outputs: Arrays, *, to_inputs: bool = False) -> NoReturn:
        self.forward(d_outputs)
