"""A GPU as a device for torch: pinned copies, its generator, CUDA graphs and NCCL."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import msgpack
import numpy as np
import torch

from rollcast.accel.pytorch.device import TorchDevice, Work, as_tensor
from rollcast.runtime.ownership import collection_paused

_CAPTURE_LOCK = threading.Lock()
"""A lock around captures, since torch allows a process only one at a time."""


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
        # Freeing a dead learner's graph, such as the trial's, would break the capture. The stream's
        # block puts the current stream back, which a failed capture does not.
        with _CAPTURE_LOCK, collection_paused(), torch.cuda.stream(self._stream), capturing:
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

    def share(self, tensor: torch.Tensor) -> np.ndarray:
        """Return a CUDA IPC handle, as `torch.multiprocessing` makes it, but with no pickle.

        torch keeps the memory until the receiver has let go of it.
        """
        own = tensor.clone(memory_format=torch.contiguous_format)
        handle = own.untyped_storage()._share_cuda_() if own.numel() else None
        fields = str(own.dtype).removeprefix("torch."), tuple(own.shape), handle
        return np.frombuffer(msgpack.packb(fields), np.uint8)

    def receive(self, shared: np.ndarray) -> torch.Tensor:
        """Return a copy of a shared tensor, whose values then outlive the sending process."""
        dtype, shape, handle = msgpack.unpackb(shared.tobytes())
        own = torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
        if handle:
            storage: Any = torch.UntypedStorage._new_shared_cuda(*handle)
            own.copy_(own.new_empty(0).set_(storage).view(shape))
            # torch unmaps the storage as it is freed, and only then waits for the copy.
            torch.cuda.current_stream(self.device).synchronize()
        return own

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def identity(self) -> str:
        if not torch.distributed.is_available() or not torch.distributed.is_nccl_available():
            return ""
        return str(torch.cuda.get_device_properties(self.device).uuid)

    def process_group(self, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        """Return a new NCCL group. The user's own program may be using torch's default one."""
        nccl: Any = torch.distributed.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = timeout
        try:
            return nccl(store, rank, size, options, device_id=self.device)
        except TypeError:  # an older torch, which takes the GPU from the first tensor
            return nccl(store, rank, size, options)

    def generators(self) -> list[torch.Generator]:
        return [torch.default_generator, torch.cuda.default_generators[self.device.index]]

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed this block, with this GPU as the current one and deterministic kernels."""
        with torch.cuda.device(self.device), super().seeded(seed), _deterministic_kernels():
            yield


@contextmanager
def _deterministic_kernels() -> Iterator[None]:
    """Avoid atomic additions, as in `scatter_add`, whose order changes from run to run.

    torch warns of an operation that has no other kernel, unless the caller has asked for an error.
    """
    settings: Any = torch.utils.deterministic
    mode = torch.get_deterministic_debug_mode()
    fills = settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(mode or "warn")
    settings.fill_uninitialized_memory = False  # which would add a kernel to each allocation
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fills
