"""Device memory held in torch tensors. It works on the CPU too, which is how CI tests it."""

import time
from typing import Any

import numpy as np
import torch

from rollcast.accel.portable.runtime import Buffer, Memory


class TorchMemory(Memory):
    """Copies through pinned buffers, which torch pools. Copies to the device are asynchronous."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.device = torch.device(name)
        self._pinned = self.device.type == "cuda"
        self.times = dict.fromkeys(("copy in", "copy out"), 0.0)
        """Seconds that the host spent. For a copy in, that is only staging and queueing it."""

    def allocate(self, count: int, dtype: Any) -> Buffer:
        return torch.empty(count, dtype=getattr(torch, np.dtype(dtype).name), device=self.device)

    def write(self, buffer: Buffer, array: np.ndarray, offset: int = 0) -> None:
        started = time.perf_counter()
        staged = torch.empty(array.size, dtype=buffer.dtype, pin_memory=self._pinned)
        staged.numpy()[:] = array.ravel()
        buffer[offset : offset + array.size].copy_(staged, non_blocking=True)
        self.times["copy in"] += time.perf_counter() - started

    def read(self, buffer: Buffer, out: np.ndarray, offset: int = 0) -> None:
        if self._pinned:  # wait here, so that earlier kernels are not timed as part of the copy
            torch.cuda.current_stream(self.device).synchronize()
        started = time.perf_counter()
        staged = torch.empty(out.size, dtype=buffer.dtype, pin_memory=self._pinned)
        staged.copy_(buffer[offset : offset + out.size])
        out[...] = staged.numpy().reshape(out.shape)
        self.times["copy out"] += time.perf_counter() - started
