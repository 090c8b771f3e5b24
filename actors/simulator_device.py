"""Tells a rank which device its actor's torch simulator is on, and whether they can share it."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from rollcast.envserver.batched.kept import kept_torch_device

_SAMPLE = [1, 2, 3]


class SimulatorDevice(NamedTuple):
    name: str
    sample: bytes = b""
    """A tensor that the simulator's process has shared, if it is on a GPU and that worked."""

    def can_share(self) -> bool:
        """Return whether this process can receive the simulator's tensors, by trying the sample."""
        if self.name == "cpu":
            return True
        with suppress(RuntimeError, ValueError):
            shared = np.frombuffer(self.sample, np.uint8)
            return _gpu(self.name).receive(shared).tolist() == _SAMPLE
        return False


def find_simulator_device() -> SimulatorDevice | None:
    """Return the device of the torch simulator that this process has just described, if any."""
    name = kept_torch_device()
    if name.startswith("cuda"):
        with suppress(RuntimeError):
            gpu = _gpu(name)
            return SimulatorDevice(name, gpu.share(gpu.upload(np.array(_SAMPLE))).tobytes())
    return SimulatorDevice(name) if name else None


def _gpu(name: str) -> Any:
    from rollcast.accel.cuda.device import CudaDevice  # it loads torch

    return CudaDevice(int(name.partition(":")[2]))
