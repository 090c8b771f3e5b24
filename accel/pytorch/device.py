"""A device that torch computes on. All that passes between it and the host goes through here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rollcast.runtime.global_generators import GENERATORS_LOCK
from rollcast.runtime.ownership import may_change_process, undo_on_return

Work = Callable[[], None]
"""A function that reads and writes only tensors that outlive it."""


class Capturer(Protocol):
    def warm_up(self, work: Work) -> None:
        """Run the work eagerly, as it would run in a capture."""

    def capture(self, work: Work) -> Work:
        """Record the work without doing it. Return a function that does it."""


class TorchDevice:
    """The CPU as a device for torch, and the base class of the other devices."""

    is_host = True
    """Whether reading a tensor's value is free."""

    def __init__(
        self, name: str = "cpu", threads: int = 1, capturer: Capturer | None = None
    ) -> None:
        self.device = torch.device(name)
        self.threads = threads
        self.capturer = capturer

    def upload(self, array: np.ndarray) -> Tensor:
        """Return the array on the device. On the CPU they share their memory."""
        return as_tensor(array)

    def download(self, tensor: Tensor) -> np.ndarray:
        """Wait for the device, and return the tensor's values."""
        return tensor.detach().cpu().numpy()

    def share(self, tensor: Tensor) -> np.ndarray:
        """Return what another process of this machine needs in order to `receive` the tensor."""
        return self.download(tensor)

    def receive(self, shared: np.ndarray) -> Tensor:
        """Return a tensor of this process's own, with the values of one that was shared."""
        return self.upload(shared)

    def free_memory(self) -> int:
        """Return the bytes that a copy of the replay buffer could take. The CPU needs no copy."""
        return 0

    def identity(self) -> str:
        """Return a name that no other GPU has, or "" if this is no GPU that NCCL can use."""
        return ""

    def process_group(self, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        """Join ranks whose devices all have an `identity`, to all-reduce between the devices."""
        raise NotImplementedError

    def generators(self) -> list[torch.Generator]:
        return [torch.default_generator]

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed torch's random numbers for this block, and leave the caller's as they were."""
        with GENERATORS_LOCK:
            states = [(generator, generator.get_state()) for generator in self.generators()]
            for generator, _ in states:
                generator.manual_seed(seed)
            try:
                yield
            finally:
                for generator, state in states:
                    generator.set_state(state)


def as_tensor(array: np.ndarray) -> Tensor:
    """Return a view of the array. Wide unsigned integers appear signed, which torch can index."""
    if not (array.flags.c_contiguous and array.flags.writeable):
        array = array.copy()
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.view(f"i{array.itemsize}")
    return torch.from_numpy(array)


def use_threads(count: int) -> None:
    """Set how many threads torch uses for this thread's work, if Rollcast may change that."""
    if may_change_process() and (before := torch.get_num_threads()) != count:
        undo_on_return(torch.set_num_threads, before)
        torch.set_num_threads(count)
