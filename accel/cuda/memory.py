"""A device's memory as torch's tensors. It works on the CPU too, which is how CI tests it."""

from typing import Any

import numpy as np
import torch

from rollcast.accel.portable.runtime import Buffer, Memory


class TorchMemory(Memory):
    """Copies go through pinned buffers, which torch pools, and those to the device do not wait."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.device = torch.device(name)
        self._pinned = self.device.type == "cuda"

    def allocate(self, count: int, dtype: Any) -> Buffer:
        return torch.empty(count, dtype=getattr(torch, np.dtype(dtype).name), device=self.device)

    def write(self, buffer: Buffer, array: np.ndarray, at: int = 0) -> None:
        staged = torch.empty(array.size, dtype=buffer.dtype, pin_memory=self._pinned)
        staged.numpy()[:] = array.ravel()
        buffer[at : at + array.size].copy_(staged, non_blocking=True)

    def read(self, buffer: Buffer, out: np.ndarray, at: int = 0) -> None:
        staged = torch.empty(out.size, dtype=buffer.dtype, pin_memory=self._pinned)
        staged.copy_(buffer[at : at + out.size])
        out[...] = staged.numpy().reshape(out.shape)
