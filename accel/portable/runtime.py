"""The memory and kernel-launch interfaces that OpenCL and CUDA each implement."""

import weakref
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.accel.backend import DeviceError

SOURCE = Path(__file__).with_name("kernels.cl")
Buffer = Any

# _LANES and _TILE must equal LANES and TILE in kernels.cl.
_LANES = 8
_TILE = 32
_GROUP_SIZE = 64
_MAX_ELEMENTS = 2**31 - 2**16
"""The kernels index by 32-bit integers."""


class Memory(ABC):
    """A device's buffers, including its copies of the host's arrays.

    Buffers come from a pool and return to it, so repeated work allocates nothing.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._mirrors: dict[int, Buffer] = {}

    @abstractmethod
    def allocate(self, count: int, dtype: Any) -> Buffer: ...

    @abstractmethod
    def write(self, buffer: Buffer, array: np.ndarray, offset: int = 0) -> None:
        """Copy a contiguous `array` into `buffer`. The caller may change it once this returns."""

    @abstractmethod
    def read(self, buffer: Buffer, out: np.ndarray, offset: int = 0) -> None:
        """Wait for all queued work, and then copy from `buffer` into `out`."""

    def empty(self, count: int, dtype: Any = np.float32) -> Buffer:
        if count > _MAX_ELEMENTS:
            raise DeviceError(
                f"An array of {count:,} numbers is too large for {self.name}. Lower "
                "environment.count, agent.unroll or agent.minibatch."
            )
        return self.allocate(max(1, count), dtype)

    def send(self, array: np.ndarray, dtype: Any = np.float32) -> Buffer:
        """Return a new buffer that holds a copy of `array`."""
        buffer = self.empty(array.size, dtype)
        self.write(buffer, np.ascontiguousarray(array, dtype))
        return buffer

    def fetch(self, buffer: Buffer, shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
        """Return a new host array that holds a copy of `buffer`."""
        out = np.empty(shape, dtype)
        self.read(buffer, out)
        return out

    def mirror(self, view: np.ndarray) -> tuple[Buffer, int]:
        """Return the device's copy of the array that `view` is a slice of, and `view`'s offset.

        The copy is made on the first call, and lives as long as that array.
        """
        base_array = view.base if isinstance(view.base, np.ndarray) else view
        if id(base_array) not in self._mirrors:
            self._mirrors[id(base_array)] = self.send(base_array)
            weakref.finalize(base_array, self._mirrors.pop, id(base_array)).atexit = False
        return self._mirrors[id(base_array)], (
            view.ctypes.data - base_array.ctypes.data
        ) // view.itemsize

    def push(self, *arrays: np.ndarray) -> None:
        for array in filter(self._is_mirrored, arrays):
            buffer, offset = self.mirror(array)
            self.write(buffer, array, offset)

    def pull(self, *arrays: np.ndarray) -> None:
        for array in filter(self._is_mirrored, arrays):
            buffer, offset = self.mirror(array)
            self.read(buffer, array, offset)

    def _is_mirrored(self, view: np.ndarray) -> bool:
        return id(view) in self._mirrors or id(view.base) in self._mirrors


class Runtime(Memory):
    """A device's memory, and a way to launch the portable kernels on it."""

    times: dict[str, float]
    """Total seconds in `copy in`, `compute` and `copy out`, if the device reports them."""

    @abstractmethod
    def launch(
        self, kernel: str, groups: tuple[int, int], lanes: tuple[int, int], *arguments: Any
    ) -> None:
        """Queue `groups` work-groups of `lanes` items. Arguments are buffers, ints and floats."""

    def for_each(self, kernel: str, count: int, *arguments: Any) -> None:
        """Launch an elementwise kernel on `count` items. `count` is also its first argument."""
        if count:
            self.launch(kernel, (-(-count // _GROUP_SIZE), 1), (_GROUP_SIZE, 1), count, *arguments)

    def tiled(self, kernel: str, rows: int, columns: int, *arguments: Any) -> None:
        """Launch a matrix kernel, with a work-group for each tile of its output."""
        self.launch(kernel, (-(-rows // _TILE), -(-columns // _TILE)), (_LANES, _LANES), *arguments)
