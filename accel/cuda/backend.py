"""The CUDA backend. Agents learn in torch. Dense policies act on the portable kernels."""

from contextlib import suppress

import numpy as np
import torch

from rollcast.accel.backend import Model
from rollcast.accel.cuda.device import CudaDevice
from rollcast.accel.cuda.runtime import CudaRuntime
from rollcast.accel.network import Network
from rollcast.accel.portable.backend import PortableBackend
from rollcast.accel.portable.model import unsupported_feature
from rollcast.accel.pytorch.device import TorchDevice
from rollcast.accel.pytorch.inference import InferenceModel, SharedNetwork
from rollcast.runtime.ownership import undo_on_return


class CudaBackend(PortableBackend):
    learns_in_torch = True

    def __init__(self, number: int, learns: bool) -> None:
        super().__init__(CudaRuntime(number), learns)
        self._number = number
        self._networks: dict[Network, SharedNetwork] = {}
        # The same seed must give the same weights, and outputs must match the other backends'.
        cudnn = torch.backends.cudnn
        for flag, value in {"deterministic": True, "allow_tf32": False}.items():
            with suppress(RuntimeError):  # `allow_tf32` is unreadable after `fp32_precision` is set
                undo_on_return(setattr, cudnn, flag, getattr(cudnn, flag))
            setattr(cudnn, flag, value)

    def torch_device(self) -> TorchDevice:
        return CudaDevice(self._number)

    def model(self, network: Network, parameters: np.ndarray) -> Model:
        if not unsupported_feature(network, learns=True):
            return super().model(network, parameters)
        if network not in self._networks:
            self._networks[network] = SharedNetwork(network, self.torch_device())
        return InferenceModel(self._networks[network], parameters)
