"""The cores and memory of this process."""

import ctypes
import os
import platform


def usable_cores() -> list[int]:
    """Return the cores that this process may run on, which a scheduler may have narrowed."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Otherwise each update pays to fault its arrays in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 32 << 20)
