"""Waits for sockets and shared-memory channels, without sleeping when a reply is about to come.

Waking a process on an idle core takes longer than a cheap step, above all in a virtual machine. So
a short wait for a channel spins, but only while every runnable thread on the machine has a core.
"""

import math
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import zmq

from rollcast.runtime.machine import usable_cores

SPIN_S = 1e-3
"""The longest spin. A wait spins only if the one before it was shorter than this."""
_POLLS_PER_CHECK = 8
"""A spin looks again at the machine's load after this many polls."""
_READABLE = int(zmq.POLLIN)

Pollable: TypeAlias = zmq.Socket | int
"""A ZeroMQ socket, or a channel's file descriptor."""


class Poller:
    """Waits until something is readable. It remembers whether its last wait was short."""

    def __init__(self) -> None:
        self._was_short = True

    def wait(self, awaited: Iterable[Pollable], timeout_s: float, spin: bool) -> dict[Any, int]:
        """Return those that are readable, as keys. A negative time-out is none.

        Set `spin` when waiting for a channel. A socket's message needs a core for ZeroMQ's thread.
        """
        items: Any = [(item, _READABLE) for item in awaited]
        if not (spin and timeout_s):
            return dict(zmq.zmq_poll(items, int(timeout_s * 1000)))
        limit = time.perf_counter() + SPIN_S
        while self._was_short and time.perf_counter() < limit and cores_are_free():
            for _ in range(_POLLS_PER_CHECK):
                if readable := zmq.zmq_poll(items, 0):
                    return dict(readable)
                os.sched_yield()  # the peer may be queued on this core
        readable = zmq.zmq_poll(items, int(timeout_s * 1000))
        self._was_short = time.perf_counter() < limit
        return dict(readable)


def cores_are_free() -> bool:
    """Return whether this process may use two or more cores, and one for each runnable thread."""
    cores = _core_count()
    return cores >= 2 and 0 < _runnable_threads() <= cores


def _runnable_threads() -> int:
    """Return how many threads on the machine are running or queued, or 0 if that is not known."""
    try:
        return int(os.pread(_load_file(), 64, 0).split()[3].partition(b"/")[0])
    except (OSError, LookupError, ValueError):
        return 0


@cache
def _load_file() -> int:
    with suppress(OSError):
        return os.open("/proc/loadavg", os.O_RDONLY)
    return -1


@cache
def _core_count() -> float:
    """Return the cores that this process may run on, or its container's quota if that is less."""
    return min(cpu_quota(Path("/sys/fs/cgroup")), len(usable_cores()))


def cpu_quota(cgroup: Path) -> float:
    """Return how many cores' worth of time a cgroup may use, which is infinite with no limit."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # absent, or "max"
            text = " ".join((cgroup / name).read_text() for name in names)
            allowed, period = map(int, text.split())
            if allowed > 0:
                return allowed / period
    return math.inf
