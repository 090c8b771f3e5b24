"""Waits for sockets and shared-memory channels, without sleeping when a reply is about to come.

Waking a process on an idle core takes longer than a cheap step, above all in a virtual machine. So
a short wait for a channel spins, but only while every runnable thread on the machine has a core.
"""

import math
import os
import select
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import zmq

from rollcast.runtime.machine import usable_cores

SPIN_S = 1e-3
"""The longest spin. A wait spins only if the one before it was shorter than this."""
_POLLS_PER_CHECK = 16
"""The number of polls between a spin's checks of the machine's load."""
_BUSY_S = 2e-3
"""How long a busy machine is assumed to stay busy, since checking costs CPU time too."""
_READABLE = int(zmq.POLLIN)
_FILE = int(zmq.FD)

Pollable: TypeAlias = zmq.Socket | int
"""A ZeroMQ socket, or a file descriptor such as a channel's."""


class Poller:
    """Waits until any of the sockets and files that it watches is readable."""

    def __init__(self) -> None:
        self._files = select.poll()
        self._plain_files: set[int] = set()
        self._sockets: dict[zmq.Socket, int] = {}
        """Each socket's file, which signals only changes since the socket's last poll or use."""
        self._was_short = True
        self._busy_until = 0.0

    def watch(self, item: Pollable) -> None:
        if isinstance(item, int):
            self._plain_files.add(item)
            self._files.register(item, select.POLLIN)
        else:
            self._sockets[item] = zmq.backend.Socket.get(item, _FILE)  # type: ignore[assignment]
            self._files.register(self._sockets[item], select.POLLIN)

    def unwatch(self, item: Pollable) -> None:
        """Stop watching a socket or file, even one that has been closed."""
        if isinstance(item, int):
            self._plain_files.remove(item)
            self._files.unregister(item)
        else:
            self._files.unregister(self._sockets.pop(item))

    def wait(self, timeout_s: float, spin: bool = False) -> list[Pollable]:
        """Wait for watched items to be readable, and return them. A negative time-out is no limit.

        `spin` has no effect with only sockets, whose messages need a core for ZeroMQ's thread.
        """
        timeout_ms = int(timeout_s * 1000)
        if not self._plain_files:
            return self._readable_sockets(timeout_ms)
        readable = self._readable_sockets(0) if self._sockets else []
        if readable or not timeout_ms:
            events = self._files.poll(0)
        else:
            events = self._spin_or_sleep(timeout_ms) if spin else self._files.poll(timeout_ms)
        files: list[Pollable] = [file for file, _ in events if file in self._plain_files]
        if len(files) < len(events):
            readable = self._readable_sockets(0)
        return readable + files

    def _readable_sockets(self, timeout_ms: int) -> list[Pollable]:
        items: Any = [(socket, _READABLE) for socket in self._sockets]
        return [socket for socket, _ in zmq.zmq_poll(items, timeout_ms)]

    def _spin_or_sleep(self, timeout_ms: int) -> list[tuple[int, int]]:
        started = time.perf_counter()
        limit = started + SPIN_S
        while self._was_short and self._busy_until < started and time.perf_counter() < limit:
            if not cores_are_free():
                self._busy_until = started + _BUSY_S
                break
            for _ in range(_POLLS_PER_CHECK):
                if events := self._files.poll(0):
                    return events
                os.sched_yield()  # the peer may be queued on this core
        events = self._files.poll(timeout_ms)
        self._was_short = time.perf_counter() < limit
        return events


def cores_are_free() -> bool:
    """Return whether this process may use two or more cores, and one for each runnable thread."""
    cores = core_count()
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
def core_count() -> float:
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
