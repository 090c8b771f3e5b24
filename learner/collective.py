"""The ranks of a run: one process alone, or an MPI world."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn, Protocol, TypeVar

import msgpack
import numpy as np

from rollcast.agents.interface import Collective
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.stopwatch import Stopwatch

_YIELD_FOR_S = 0.002
"""How long a waiting rank only offers its core to others, before it starts to sleep."""

T = TypeVar("T")


class World(Collective, Protocol):
    def gather(self, array: np.ndarray, idle: Callable[[], None] | None = None) -> np.ndarray:
        """Return every rank's array, stacked. `idle` is called while the wait is long."""

    def share(self, value: Any) -> list[Any]:
        """Return every rank's value, which is plain data."""


class SingleRank:
    rank = 0
    size = 1

    def average(self, flat: np.ndarray) -> None:
        """One rank's mean is itself."""

    def broadcast(self, flat: np.ndarray) -> None:
        """One rank is rank 0."""

    def gather(self, array: np.ndarray, idle: Callable[[], None] | None = None) -> np.ndarray:
        return array[None]

    def share(self, value: Any) -> list[Any]:
        return [value]


class MpiWorld:
    """Uses only non-blocking calls, because a blocking one spins a whole core."""

    def __init__(self) -> None:
        from mpi4py import MPI

        self._mpi = MPI
        self._world = MPI.COMM_WORLD
        self.rank = self._world.rank
        self.size = self._world.size

    def average(self, flat: np.ndarray) -> None:
        self._wait(self._world.Iallreduce(self._mpi.IN_PLACE, flat))
        flat /= self.size

    def broadcast(self, flat: np.ndarray) -> None:
        self._wait(self._world.Ibcast(flat))

    def gather(self, array: np.ndarray, idle: Callable[[], None] | None = None) -> np.ndarray:
        mine = np.ascontiguousarray(array)
        everyone = np.empty((self.size, *array.shape), array.dtype)
        self._wait(self._world.Iallgather(mine, everyone), idle)
        return everyone

    def share(self, value: Any) -> list[Any]:
        packed = np.frombuffer(msgpack.packb(value), np.uint8)  # mpi4py would pickle it
        sizes = self.gather(np.array([packed.size]))[:, 0]
        rows = self.gather(np.pad(packed, (0, sizes.max() - packed.size)))
        return [
            msgpack.unpackb(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)
        ]

    def abort(self, status: int) -> NoReturn:
        """End every rank, wherever it is."""
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # the launcher drops output that it has not yet forwarded
        self._world.Abort(status)
        os._exit(status)  # MPICH's can return, before its launcher has ended this process

    def _wait(self, request: Any, idle: Callable[[], None] | None = None) -> None:
        started = time.perf_counter()
        while not request.Test():
            waited = time.perf_counter() - started
            if waited < _YIELD_FOR_S:
                os.sched_yield()
                continue
            if idle:
                idle()
            time.sleep(min(waited / 20, 0.005))


class TimedCollective:
    """What a learner is given, so that its time in the collective is counted apart."""

    def __init__(self, world: World, stopwatch: Stopwatch) -> None:
        self._world = world
        self._stopwatch = stopwatch
        self.rank = world.rank
        self.size = world.size

    def average(self, flat: np.ndarray) -> None:
        with self._stopwatch("all-reduce"):
            self._world.average(flat)

    def broadcast(self, flat: np.ndarray) -> None:
        self._world.broadcast(flat)

    def gather(self, array: np.ndarray) -> np.ndarray:
        with self._stopwatch("all-reduce"):
            return self._world.gather(array)


class CollectiveError(RollcastError):
    """An error that every rank raises at the same point, so that one of them can report it."""


def on_all_ranks(world: World, action: Callable[[], T]) -> T:
    """Run `action` on each rank. If any meets a user's error, all raise the first of those."""
    result: Any = None
    try:
        result = action()
        problem = None
    except RollcastError as error:
        problem = str(error)
    for problem in world.share(problem):  # noqa: B020
        if problem is not None:
            raise CollectiveError(problem)
    return result


def on_rank_zero(world: World, action: Callable[[], T]) -> T:
    """Run `action` on rank 0 alone, and give every rank its result, which is plain data."""
    return world.share(on_all_ranks(world, lambda: None if world.rank else action()))[0]
