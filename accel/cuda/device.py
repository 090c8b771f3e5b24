"""A GPU as a device for torch: pinned copies, its generator, CUDA graphs and NCCL."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from rollcast.accel.pytorch.device import TorchDevice, Work, as_tensor


class CudaCapturer:
    """Warms up and captures on one side stream, since the default stream cannot be captured."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def warm_up(self, work: Work) -> None:
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            work()
        main.wait_stream(self._stream)

    def capture(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        # In the default mode, `global`, another thread of this process would break the capture by
        # allocating or by waiting for its own stream.
        capturing = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        # The outer block puts the current stream back, which a failed capture does not.
        with torch.cuda.stream(self._stream), capturing:
            work()
        return graph.replay


class CudaDevice(TorchDevice):
    is_host = False

    def __init__(self, number: int) -> None:
        name = f"cuda:{number}"
        super().__init__(name, capturer=CudaCapturer(torch.device(name)))

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """Queue a copy from pinned memory, which torch pools."""
        return as_tensor(array).pin_memory().to(self.device, non_blocking=True)

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def identity(self) -> str:
        if not torch.distributed.is_available() or not torch.distributed.is_nccl_available():
            return ""
        return str(torch.cuda.get_device_properties(self.device).uuid)

    def process_group(self, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        """It is not torch's default group, which the user's own program may be using."""
        nccl: Any = torch.distributed.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = timeout
        return nccl(store, rank, size, options)

    def generators(self) -> list[torch.Generator]:
        return [torch.default_generator, torch.cuda.default_generators[self.device.index]]

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """This GPU is also the current one in the block, since a rank may use two."""
        with torch.cuda.device(self.device), super().seeded(seed):
            yield
