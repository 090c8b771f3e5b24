"""Communication among a run's ranks, whether there is one process or an MPI world."""

import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn, Protocol, TypeVar

import msgpack
import numpy as np

from rollcast.agents.common.interface import Collective
from rollcast.learner import silent_ranks
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.stopwatch import Stopwatch

_YIELD_FOR_S = 0.002
"""How long a waiting rank polls with `sched_yield`, before it starts to sleep between polls."""

T = TypeVar("T")


class World(Collective, Protocol):
    """The `Collective` that agents use, plus what the round loop needs."""

    def gather(self, array: np.ndarray, idle: Callable[[], None] | None = None) -> np.ndarray:
        """Return every rank's array, stacked. `idle` is called repeatedly in a long wait."""

    def gather_objects(self, value: Any) -> list[Any]:
        """Return every rank's value, in rank order. Values must be data that msgpack can hold."""


class SingleRank:
    """The world of a run with one process, which needs no MPI."""

    rank = 0
    size = 1

    def average(self, flat: np.ndarray) -> None:
        """Do nothing: the mean over one rank is its own array."""

    def broadcast(self, flat: np.ndarray) -> None:
        """Do nothing: the only rank is rank 0."""

    def gather(self, array: np.ndarray, idle: Callable[[], None] | None = None) -> np.ndarray:
        return array[None]

    def gather_objects(self, value: Any) -> list[Any]:
        return [value]


class MpiWorld:
    """MPI's `COMM_WORLD`. It uses non-blocking calls, because a blocking one spins a whole core."""

    def __init__(self) -> None:
        from mpi4py import MPI

        self._mpi = MPI
        self._world = MPI.COMM_WORLD
        self.rank = self._world.rank
        self.size = self._world.size
        self._calls = 0
        self._silent = silent_ranks.SilentRanks(self._world)
        name = f"Rank {self.rank} (process {os.getpid()} on {socket.gethostname()})"
        self._silent.names = self.gather_objects(name)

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

    def gather_objects(self, value: Any) -> list[Any]:
        data = msgpack.packb(value, unicode_errors="surrogatepass")  # mpi4py would pickle it
        packed = np.frombuffer(data, np.uint8)
        sizes = self.gather(np.array([packed.size]))[:, 0]
        rows = self.gather(np.pad(packed, (0, sizes.max() - packed.size)))
        return [
            msgpack.unpackb(row[:size].tobytes(), unicode_errors="surrogatepass")
            for row, size in zip(rows, sizes, strict=True)
        ]

    def close(self) -> None:
        """Read any unread notices, of which MPI may warn when the process exits."""
        self._silent.receive()

    def abort(self, status: int) -> NoReturn:
        """End every rank at once, whatever it is doing."""
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # the launcher drops output that it has not yet forwarded
        self._world.Abort(status)
        os._exit(status)  # MPICH's Abort can return before its launcher has ended this process

    def _wait(self, request: Any, idle: Callable[[], None] | None = None) -> None:
        self._calls += 1
        started = time.perf_counter()
        while not request.Test():
            waited = time.perf_counter() - started
            if waited < _YIELD_FOR_S:
                os.sched_yield()
                continue
            if idle:
                idle()
            if waited >= silent_ranks.NOTICE_AFTER_S:
                self._silent.check(self._calls, waited)
            time.sleep(min(waited / 20, 0.005))
        if self._silent.reported:
            self._silent.report_end(time.perf_counter() - started)


class TimedCollective:
    """Wraps a world for a learner, so that the profile counts all-reduce apart from learning."""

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
    """Run `action` on each rank. If any raises `RollcastError`, all raise the lowest rank's."""
    result: Any = None
    own_problem = None
    try:
        result = action()
    except RollcastError as error:
        own_problem = str(error)
    for problem in world.gather_objects(own_problem):
        if problem is not None:
            raise CollectiveError(problem)
    return result


def on_rank_zero(world: World, action: Callable[[], T]) -> T:
    """Run `action` on rank 0 alone, and return its result, which must be plain data, on all."""
    result = on_all_ranks(world, lambda: action() if world.rank == 0 else None)
    return world.gather_objects(result)[0]
