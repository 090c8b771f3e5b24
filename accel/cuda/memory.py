"""A device's memory as torch's tensors. It works on the CPU too, which is how CI tests it."""

import time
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
        self.times = dict.fromkeys(("copy in", "copy out"), 0.0)
        """As the host feels them: a copy in is only staged and queued."""

    def allocate(self, count: int, dtype: Any) -> Buffer:
        return torch.empty(count, dtype=getattr(torch, np.dtype(dtype).name), device=self.device)

    def write(self, buffer: Buffer, array: np.ndarray, at: int = 0) -> None:
        started = time.perf_counter()
        staged = torch.empty(array.size, dtype=buffer.dtype, pin_memory=self._pinned)
        staged.numpy()[:] = array.ravel()
        buffer[at : at + array.size].copy_(staged, non_blocking=True)
        self.times["copy in"] += time.perf_counter() - started

    def read(self, buffer: Buffer, out: np.ndarray, at: int = 0) -> None:
        if self._pinned:  # the copy would wait anyway, and be charged for the kernels before it
            torch.cuda.current_stream(self.device).synchronize()
        started = time.perf_counter()
        staged = torch.empty(out.size, dtype=buffer.dtype, pin_memory=self._pinned)
        staged.copy_(buffer[at : at + out.size])
        out[...] = staged.numpy().reshape(out.shape)
        self.times["copy out"] += time.perf_counter() - started
