"""What OpenCL and CUDA each supply, and the device's copies of arrays that the host owns."""

import weakref
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.accel.backend import DeviceError

SOURCE = Path(__file__).with_name("kernels.cl")
Buffer = Any

_LANES = 8
_TILE = 32
_LINE = 64
_MOST_ELEMENTS = 2**31 - 2**16
"""The kernels index by 32-bit integers."""


class Memory(ABC):
    """Buffers come from a pool and return to it, so steady work allocates nothing."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._mirrors: dict[int, Buffer] = {}

    @abstractmethod
    def allocate(self, count: int, dtype: Any) -> Buffer: ...

    @abstractmethod
    def write(self, buffer: Buffer, array: np.ndarray, at: int = 0) -> None:
        """`array` is contiguous, and may change as soon as this returns."""

    @abstractmethod
    def read(self, buffer: Buffer, out: np.ndarray, at: int = 0) -> None:
        """Wait for all work so far, and fill `out`."""

    def empty(self, count: int, dtype: Any = np.float32) -> Buffer:
        if count > _MOST_ELEMENTS:
            raise DeviceError(
                f"An array of {count:,} numbers is too large for {self.name}. Lower "
                "environment.count, agent.unroll or agent.minibatch."
            )
        return self.allocate(max(1, count), dtype)

    def send(self, array: np.ndarray, dtype: Any = np.float32) -> Buffer:
        self.write(buffer := self.empty(array.size, dtype), np.ascontiguousarray(array, dtype))
        return buffer

    def fetch(self, buffer: Buffer, shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
        self.read(buffer, out := np.empty(shape, dtype))
        return out

    def mirror(self, view: np.ndarray) -> tuple[Buffer, int]:
        """Return the copy of the array that `view` is a slice of, and where in it `view` begins.

        The copy is made the first time, and lasts as long as that array.
        """
        whole = view.base if isinstance(view.base, np.ndarray) else view
        if id(whole) not in self._mirrors:
            self._mirrors[id(whole)] = self.send(whole)
            weakref.finalize(whole, self._mirrors.pop, id(whole)).atexit = False
        return self._mirrors[id(whole)], (view.ctypes.data - whole.ctypes.data) // view.itemsize

    def push(self, *arrays: np.ndarray) -> None:
        for array in filter(self._is_mirrored, arrays):
            buffer, at = self.mirror(array)
            self.write(buffer, array, at)

    def pull(self, *arrays: np.ndarray) -> None:
        for array in filter(self._is_mirrored, arrays):
            buffer, at = self.mirror(array)
            self.read(buffer, array, at)

    def _is_mirrored(self, view: np.ndarray) -> bool:
        return id(view) in self._mirrors or id(view.base) in self._mirrors


class Runtime(Memory):
    times: dict[str, float]
    """Seconds so far in `copy in`, `compute` and `copy out`, if the device reports them."""

    @abstractmethod
    def launch(
        self, kernel: str, groups: tuple[int, int], lanes: tuple[int, int], *arguments: Any
    ) -> None:
        """Arguments are buffers, ints and floats."""

    def for_each(self, kernel: str, count: int, *arguments: Any) -> None:
        if count:
            self.launch(kernel, (-(-count // _LINE), 1), (_LINE, 1), count, *arguments)

    def tiled(self, kernel: str, rows: int, columns: int, *arguments: Any) -> None:
        self.launch(kernel, (-(-rows // _TILE), -(-columns // _TILE)), (_LANES, _LANES), *arguments)
