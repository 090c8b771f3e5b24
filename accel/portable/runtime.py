"""The memory and kernel-launch interface that OpenCL and CUDA each implement."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.accel.backend import DeviceError

Buffer = Any
Function = Any
"""A compiled device kernel."""

_GROUP_SIZE = 64
_MAX_ITEMS = 2**31 - 2**16
"""The most work-items in a launch, since 32-bit integers number them."""


def read_source(name: str) -> str:
    """Return a `.cl` file of this folder, as text that is both OpenCL C and CUDA C."""
    return "\n".join(Path(__file__).with_name(x).read_text() for x in ("dialects.cl", name))


class Runtime(ABC):
    """A device's memory, and a way to compile kernels and launch them.

    Buffers come from a pool and return to it, so repeated work allocates nothing. Their sizes and
    offsets are in bytes.
    """

    has_doubles = True

    def __init__(self, name: str, *timed: str) -> None:
        self.name = name
        self.times = dict.fromkeys(timed, 0.0)
        self._modules: dict[str, Any] = {}

    @abstractmethod
    def allocate(self, size: int) -> Buffer: ...

    @abstractmethod
    def write(self, buffer: Buffer, array: np.ndarray, offset: int = 0) -> None:
        """Copy a contiguous `array` into `buffer`. The caller may change it once this returns."""

    @abstractmethod
    def read(self, buffer: Buffer, out: np.ndarray, offset: int = 0) -> None:
        """Wait for all queued work, and then copy from `buffer` into a contiguous `out`."""

    @abstractmethod
    def build(self, source: str) -> Any:
        """Compile source into a module."""

    @abstractmethod
    def function_of(self, module: Any, name: str) -> Function: ...

    @abstractmethod
    def launch(self, function: Function, groups: int, group_size: int, *arguments: Any) -> None:
        """Queue work-groups. The arguments are buffers and ints."""

    def function(self, source: str, name: str) -> Function:
        """Return a kernel by its name. Each source is compiled once."""
        if source not in self._modules:
            self._modules[source] = self.build(source)
        return self.function_of(self._modules[source], name)

    def for_each(self, function: Function, count: int, *arguments: Any) -> None:
        """Launch a kernel on `count` work-items. `count` is also its first argument."""
        if count > _MAX_ITEMS:
            raise DeviceError(
                f"{count:,} numbers at once are too many for {self.name}. Lower "
                "environment.count, agent.unroll or agent.minibatch."
            )
        if count:
            self.launch(function, -(-count // _GROUP_SIZE), _GROUP_SIZE, count, *arguments)

    def send(self, array: np.ndarray, dtype: Any = np.float32) -> Buffer:
        """Return a new buffer that holds a copy of `array`."""
        array = np.ascontiguousarray(array, dtype)
        buffer = self.allocate(array.nbytes)
        self.write(buffer, array)
        return buffer

    def fetch(self, buffer: Buffer, count: int, dtype: Any = np.float32) -> np.ndarray:
        """Return a new host array that holds the first numbers of `buffer`."""
        out = np.empty(count, dtype)
        self.read(buffer, out)
        return out

    def copy_in(self, buffer: Buffer, array: np.ndarray, offset: int) -> None:
        """Write a program's array. With no doubles, each float64's 8 bytes start with a float."""
        if array.dtype == np.float64 and not self.has_doubles:
            array = array.astype(np.float32).repeat(2)
        self.write(buffer, array, offset)

    def copy_out(self, buffer: Buffer, out: np.ndarray, offset: int) -> None:
        """Read a program's array, which is stored as `copy_in` stores it."""
        self.read(buffer, out, offset)
        if out.dtype == np.float64 and not self.has_doubles:
            out.flat = out.reshape(-1).view(np.float32)[::2].copy()
