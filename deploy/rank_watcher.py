"""A small process beside each rank, which says how the rank died if the rank could not say so.

The watcher sleeps on a pipe from its rank, and the pipe closes when the rank dies. It shares the
rank's connection to the launcher, so the launcher learns of the death only after the report. The
launcher then kills each other rank's process group, whose watcher dies with it and says nothing.
"""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from rollcast.deploy import shared_memory
from rollcast.runtime.signals import SAVE_SIGNAL, STOP_SIGNALS

_JOINED = b"j"
_DISMISSED = b"\0"
"""The byte that dismisses the watcher. No path holds it, so it can follow `failure.txt`'s."""
_POLL_S = 0.005
_SLOW_START_S = 30.0
_EXIT_CODE_FIELD = 49
"""The index of the exit code in /proc/PID/stat, counted from after the program's name."""
_ADVICE = {
    signal.SIGKILL: "If nobody killed it, it may have run out of memory.",
    signal.SIGBUS: f"A full /dev/shm does this. {shared_memory.FIX}",
}


class RankWatcher:
    """Starts a rank's watcher. Make it before MPI starts, and close it before a deliberate exit."""

    current: "ClassVar[RankWatcher | None]" = None
    """This process's watcher, once MPI has started."""

    def __init__(self, rank: str) -> None:
        # The watcher inherits this mask, so it outlives the signals that Slurm sends to a job.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*STOP_SIGNALS, SAVE_SIGNAL})
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, rank, str(os.getpid()), str(os.getpgrp())],
                bufsize=0,
                stdin=subprocess.PIPE,
                pass_fds=_launcher_connection(),
                process_group=0,  # until MPI has started, it must outlive the rank to clean up
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def joined(self) -> None:
        """Tell the watcher that MPI has started, and that its files are already removed."""
        self._send(_JOINED)
        RankWatcher.current = self

    def also_report_in(self, file: Path) -> None:
        """Have the report written to this file too. Call this once at most."""
        self._send(os.fsencode(file.absolute()))

    def close(self) -> None:
        RankWatcher.current = None
        self._process.communicate(_DISMISSED)

    def _send(self, message: bytes) -> None:
        if self._process.stdin:
            with suppress(BrokenPipeError):
                self._process.stdin.write(message)


def _launcher_connection() -> list[int]:
    with suppress(KeyError, OSError):  # Open MPI has none, and a wrapper may have closed it
        descriptor = int(os.environ["PMI_FD"])
        os.fstat(descriptor)
        return [descriptor]
    return []


def describe_death(status: int | None, starting: bool) -> str:
    """Say how a rank ended. `status` is as `Popen.returncode`, or None if it is not known."""
    if starting and status in (None, -signal.SIGKILL):
        return "died as MPI started. The launcher may have killed it because another rank died."
    if status is None:
        return "was killed or has crashed."
    if status >= 0:
        return f"exited with status {status}."
    advice = next((text for number, text in _ADVICE.items() if number == -status), "")
    return f"was killed by signal {-status} ({signal.strsignal(-status)}). {advice}".strip()


def _exit_status(pid: int) -> int | None:
    """Return a dead process's status, which Linux shows until its parent has collected it."""
    with suppress(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return os.waitstatus_to_exitcode(int(fields[_EXIT_CODE_FIELD]))
    return None


def _watch_start(name: str, pid: int) -> set[Path]:
    """Wait until the rank has started MPI or has ended, and return the files that MPI made."""
    files: set[Path] = set()
    warn_at = time.monotonic() + _SLOW_START_S
    while not select.select([0], [], [], _POLL_S)[0]:
        files |= shared_memory.mapped_files(pid)
        if time.monotonic() > warn_at:
            warn_at = float("inf")
            sys.stderr.write(
                f"{name} has waited {_SLOW_START_S:g} s for MPI to start. A rank that does not say "
                "this is holding up the others.\n"
            )
    return files


def main(rank: str, pid: int, process_group: int) -> None:
    name = f"Rank {rank} (process {pid} on {socket.gethostname()})"
    files = _watch_start(name, pid)
    message = os.read(0, 1)
    starting = message != _JOINED
    if starting:
        shared_memory.remove(files)
    else:
        with suppress(PermissionError):  # the group has gone if the rank is already dead
            os.setpgid(0, process_group)
        message = sys.stdin.buffer.read()
    if message.endswith(_DISMISSED):
        return
    report = f"{name} {describe_death(_exit_status(pid), starting)}\n"
    if message:
        with suppress(OSError):
            Path(os.fsdecode(message)).write_text(report)
    sys.stderr.write(f"error: {report}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
