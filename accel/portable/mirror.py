"""A device's copy of the host's arrays, in one buffer. Between runs the host has every value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollcast.accel.portable.runtime import Buffer, Runtime

_ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@dataclass(eq=False)
class Binding:
    """A host array, as one call of `bind` gave it."""

    array: np.ndarray
    step: int = 0
    """The bytes from one update's item to the next."""
    is_read: bool = True
    is_written: bool = False
    is_constant: bool = False
    """Whether the device's copy stays right between runs, apart from `changed_rows`."""
    changed_rows: np.ndarray | None = None
    """A flag for each row, if the host tells of its changes."""

    def __post_init__(self) -> None:
        self.span = self.array.ctypes.data, self.array.nbytes


class Mirror:
    def __init__(self, runtime: Runtime) -> None:
        self.buffer: Buffer = None
        self.offsets: dict[Binding, int] = {}
        """The offset in the buffer of each array of the latest run."""
        self._runtime = runtime
        self._capacity = 0

    def copy_in(self, bindings: Sequence[Binding]) -> None:
        """Give each array a place, and copy what is not there yet. Rings must come first."""
        before = self.offsets
        offsets, size = _places(bindings)
        self.offsets = {}
        if size > self._capacity:
            # Room to spare saves copying the rings again whenever a run is a little longer.
            rings = sum(x.array.nbytes for x in bindings if x.changed_rows is not None)
            self.buffer = None
            self.buffer = self._runtime.allocate(capacity := size + max(0, size - rings))
            self._capacity = capacity
            before = {}
        for binding in _distinct([x for x in bindings if x.is_read]):
            offset = offsets[binding]
            if not binding.is_constant or before.get(binding) != offset:
                self._runtime.copy_in(self.buffer, binding.array, offset)
            elif binding.changed_rows is not None:
                edges = np.flatnonzero(np.diff(binding.changed_rows, prepend=False, append=False))
                for start, stop in edges.reshape(-1, 2).tolist():
                    at = offset + start * binding.array[:1].nbytes
                    self._runtime.copy_in(self.buffer, binding.array[start:stop], at)
            if binding.changed_rows is not None:
                binding.changed_rows[:] = False
        self.offsets = offsets

    def copy_out(self, bindings: Sequence[Binding]) -> None:
        for binding in _distinct(bindings):
            self._runtime.copy_out(self.buffer, binding.array, self.offsets[binding])


def _distinct(bindings: Sequence[Binding]) -> list[Binding]:
    """Return the first binding of each piece of memory."""
    firsts: dict[Any, Binding] = {}
    for binding in bindings:
        firsts.setdefault(binding.span, binding)
    return list(firsts.values())


def _places(bindings: Sequence[Binding]) -> tuple[dict[Binding, int], int]:
    """Return offsets in the order given, and the total. Arrays overlap as they do on the host."""
    region_of = {}
    ends: dict[int, int] = {}
    region = 0
    for address, length in sorted(binding.span for binding in bindings):
        if address >= ends.get(region, 0):
            region = address
        region_of[address] = region
        ends[region] = max(ends.get(region, 0), address + length)
    starts = {}
    size = 0
    for region in dict.fromkeys(region_of[binding.span[0]] for binding in bindings):
        starts[region] = size - region
        size += aligned(ends[region] - region)
    return {x: starts[region_of[x.span[0]]] + x.span[0] for x in bindings}, size
