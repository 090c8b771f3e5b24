"""Fits MPICH into a small /dev/shm, and removes the files that it would leave there if killed."""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rollcast.runtime.errors import RollcastError

FIX = "Free some of it, or make it larger, as with Docker's --shm-size=256m."
_FOLDER = Path("/dev/shm")
_MPICH_FILE = re.compile(rb" (/dev/shm/mpich_(?:shm|vci)_\w+)$", re.M)
_USUAL_BYTES = 6 << 20
"""A rank's usual share of /dev/shm: 1 MB of MPICH's buffers, and 4 MB of its transport UCX's."""
_BUFFERS = "MPIR_CVAR_CH4_SHM_POSIX_IQUEUE_NUM_CELLS"
_BUFFER_BYTES = 16 << 10
_USUAL_BUFFERS = 64


def settings_to_fit(ranks: int, is_one_machine: bool, count_used: bool) -> dict[str, str]:
    """Return the variables, if any, to add so that this many ranks fit in this machine's /dev/shm.

    All of them need the same. Ranks that each ask for themselves must not `count_used` space,
    which grows as they start.
    """
    if not _FOLDER.is_dir():
        return {}
    usage = shutil.disk_usage(_FOLDER)
    room = usage.free if count_used else usage.total
    if not usage.total or room >= ranks * _USUAL_BYTES:  # a size of 0 means that it has no limit
        return {}
    small = {_BUFFERS: "4", "UCX_TLS": "self,sysv" if is_one_machine else "^posix"}
    return {name: value for name, value in small.items() if name not in os.environ}


def check_room() -> None:
    """Raise if /dev/shm cannot hold this rank's buffers, since MPICH would die of a bus error."""
    needed = int(os.environ.get(_BUFFERS, _USUAL_BUFFERS)) * _BUFFER_BYTES
    if _FOLDER.is_dir() and (usage := shutil.disk_usage(_FOLDER)).total and usage.free < needed:
        raise RollcastError(
            f"/dev/shm has {usage.free >> 10:,} kB free, and MPI needs {needed >> 10:,} kB for "
            f"each rank. {FIX}"
        )


def mapped_files(pid: int) -> set[Path]:
    """Return MPICH's files that a process has mapped, which no other run can be using."""
    try:
        maps = Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return set()
    return {Path(name.decode()) for name in _MPICH_FILE.findall(maps)}


def remove(files: Iterable[Path]) -> None:
    for file in files:
        with suppress(OSError):  # another rank may have been first
            file.unlink()
