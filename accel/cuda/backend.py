"""The CUDA backend. Agents learn in torch. Recorded policies act through emitted kernels."""

from contextlib import suppress

import torch

from rollcast.accel.cuda.device import CudaDevice
from rollcast.accel.cuda.runtime import CudaRuntime
from rollcast.accel.portable.backend import PortableBackend
from rollcast.accel.pytorch.device import TorchDevice
from rollcast.runtime.ownership import undo_on_return


class CudaBackend(PortableBackend):
    def __init__(self, number: int, learns: bool) -> None:
        super().__init__(CudaRuntime(number), learns)
        self._number = number
        # The same seed must give the same weights, and outputs must match the other backends'.
        cudnn = torch.backends.cudnn
        for flag, value in {"deterministic": True, "allow_tf32": False}.items():
            with suppress(RuntimeError):  # `allow_tf32` is unreadable after `fp32_precision` is set
                undo_on_return(setattr, cudnn, flag, getattr(cudnn, flag))
            setattr(cudnn, flag, value)

    def torch_device(self) -> TorchDevice:
        return CudaDevice(self._number)
