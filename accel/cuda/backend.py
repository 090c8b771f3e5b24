"""The CUDA backend, which runs dense networks on the portable kernels and the others in torch."""

from contextlib import suppress

import numpy as np
import torch

from rollcast.accel.backend import Model
from rollcast.accel.cuda.graphs import Capture, GraphedModel, Graphs, capture_graph
from rollcast.accel.cuda.memory import TorchMemory
from rollcast.accel.cuda.runtime import CudaRuntime
from rollcast.accel.cuda.torch_model import TorchModel
from rollcast.accel.network import Network
from rollcast.accel.portable.backend import PortableBackend
from rollcast.accel.portable.model import unsupported_feature
from rollcast.accel.torch_network import TorchNetwork
from rollcast.runtime.ownership import undo_on_return


class TorchModels:
    """Makes torch models. All policy versions of a network share its function and its graphs."""

    def __init__(self, memory: TorchMemory, capture: Capture | None) -> None:
        self._memory = memory
        self._capture = capture
        self._functions: dict[Network, TorchNetwork] = {}
        self._graphs: dict[Network, Graphs] = {}

    def model(self, network: Network, parameters: np.ndarray) -> Model:
        if network not in self._functions:
            self._functions[network] = TorchNetwork(network, self._memory.device)
        function = self._functions[network]
        # A user's module may branch on its input, which a graph would freeze.
        if not self._capture or any(encoder.module for encoder in network.encoders):
            return TorchModel(self._memory, function, parameters)
        if network not in self._graphs:
            self._graphs[network] = Graphs(self._memory, function, self._capture)
        model = GraphedModel(self._memory, function, parameters)
        model.graphs = self._graphs[network]
        return model


class CudaBackend(PortableBackend):
    def __init__(self, number: int, learns: bool) -> None:
        runtime = CudaRuntime(number)
        super().__init__(runtime, learns)
        self._torch = TorchModels(runtime, None if learns else capture_graph)
        # The same seed must give the same weights, and outputs must match the other backends'.
        cudnn = torch.backends.cudnn
        for flag, value in {"deterministic": True, "allow_tf32": False}.items():
            with suppress(RuntimeError):  # `allow_tf32` is unreadable after `fp32_precision` is set
                undo_on_return(setattr, cudnn, flag, getattr(cudnn, flag))
            setattr(cudnn, flag, value)

    def model(self, network: Network, parameters: np.ndarray) -> Model:
        if unsupported_feature(network, learns=True):
            return self._torch.model(network, parameters)
        return super().model(network, parameters)
