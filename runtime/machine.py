"""The cores, memory and limits of this process."""

import ctypes
import os
import platform
import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from rollcast.runtime.ownership import may_change_process, owns_process, undo_on_return


def usable_cores() -> list[int]:
    """Return the cores that this process may run on, which a scheduler may have narrowed."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def under_slurm() -> bool:
    return "SLURM_JOB_ID" in os.environ


def available_memory() -> int:
    """Return the free memory in bytes, or the container's or job's limit if that is less."""
    limits = [psutil.virtual_memory().available]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for level in (group, *group.parents):
                for name in (f"{level}/memory.max", f"memory/{level}/memory.limit_in_bytes"):
                    with suppress(OSError, ValueError):  # absent, or "max"
                        limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def allow_many_files() -> None:
    """Raise this process's soft limit on open files to its hard limit, if Rollcast may."""
    if may_change_process():
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
            undo_on_return(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))


@contextmanager
def room_for_files(count: int) -> Iterator[None]:
    """Raise the soft limit on open files in this block, only if `count` more would not fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        if 0 <= soft < psutil.Process().num_fds() + count:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
                stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        yield


@contextmanager
def batch_scheduled_threads() -> Iterator[None]:
    """Give the threads started in this block the SCHED_BATCH policy.

    They get their fair share of the CPU, but do not preempt the running thread when they wake.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):  # only Linux has it, and a sandbox may refuse
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def keep_freed_memory() -> None:
    """Make glibc reuse large freed blocks, or every update would page-fault its arrays in again.

    glibc cannot undo this, so it is done only in Rollcast's own processes.
    """
    if owns_process() and platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_threshold = -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 32 << 20)
