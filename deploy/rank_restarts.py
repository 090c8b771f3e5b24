"""Starts a run again from its last checkpoint, when one of its ranks has died.

A rank cannot outlive itself. So `rollcast train` forks before it imports anything heavy: the child
does the command's work, and the parent only passes signals on and waits.
"""

import fcntl
import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from rollcast.runtime.files import read_json
from rollcast.runtime.signals import SAVE_SIGNAL, STOP_SIGNALS

MAX_DEATHS_WITHOUT_PROGRESS = 10
_CAUSE_VARIABLE = "ROLLCAST_RESTARTED_AFTER"
_ENDINGS = {0, 1, 2, 128 + signal.SIGPIPE, *(128 + number for number in STOP_SIGNALS)}
"""The exit statuses of ranks that ended by themselves."""
_PASSED_ON = *STOP_SIGNALS, SAVE_SIGNAL, signal.SIGQUIT, signal.SIGTSTP, signal.SIGCONT
_LOCK_WAIT_S = 120.0
"""How long to wait for the folder's lock, which orphaned ranks hold until they have saved."""

_notes: int | None = None
"""In the child, its pipe to the parent."""


@dataclass
class DeathCount:
    """Decides whether a run that has lost a rank is started again."""

    folder: Path
    max_restarts: int | None
    since: float = field(default_factory=time.time)
    """When the run was started."""
    _deaths: int = 0
    _checkpoint: Path | None = None

    def allows_restart(self) -> bool:
        """Count a death, and return whether to restart. By default, checkpoints clear the count."""
        newest = max((self.folder / "checkpoints").glob("step-*"), default=None)
        if self.max_restarts is None and newest != self._checkpoint:
            self._deaths = 0
        self._checkpoint = newest
        self._deaths += 1
        limit = MAX_DEATHS_WITHOUT_PROGRESS if self.max_restarts is None else self.max_restarts
        return self._deaths <= limit and not self.has_run_ended()

    @property
    def start_point(self) -> str:
        return "the last checkpoint" if self._checkpoint else "the start, with no checkpoint yet"

    def has_run_ended(self) -> bool:
        """Return whether the run had finished, as when a library crashes only on exit."""
        summary = self.folder / "summary.json"
        is_new = summary.exists() and summary.stat().st_mtime >= self.since
        return is_new and (read_json(summary) or {}).get("stop_reason") != "interrupted"


def is_death(status: int) -> bool:
    """Return whether an exit status, as `Popen.returncode`, is of a rank that was cut short."""
    return status not in _ENDINGS and -status not in STOP_SIGNALS


def note_run(folder: Path, max_restarts: int | None) -> None:
    """Tell the parent, if there is one, which run to resume if this process or its ranks die."""
    if _notes is not None:
        os.write(_notes, json.dumps([str(folder.absolute()), max_restarts]).encode() + b"\n")


def cause_of_restart() -> str:
    """Return why the run's last start died, or "" if this is not an automatic restart."""
    return os.environ.pop(_CAUSE_VARIABLE, "")


def fork_supervised() -> Path | None:
    """Fork a child, and another if its run dies. Each child returns any folder to resume."""
    deaths = None
    started = time.time()
    while child := _fork():
        status, was_stopped, note = _wait_for(*child)
        deaths = deaths or (note and DeathCount(Path(note[0]), note[1], started))
        if was_stopped or not deaths or not is_death(status) or deaths.has_run_ended():
            _exit_as(status)
        cause = "A rank, or the launcher of the ranks, has died."
        if status < 0:
            cause = f"The rank was killed by signal {-status} ({signal.strsignal(-status)})."
        if not deaths.allows_restart():
            print(f"error: {cause} {_no_restarts_left(deaths)}", file=sys.stderr)
            _exit_as(status)
        print(f"Restarting from {deaths.start_point}. {cause}", flush=True)
        os.environ[_CAUSE_VARIABLE] = cause
        wait_until_unlocked(deaths.folder)
    return deaths.folder if deaths else None


def wait_until_unlocked(folder: Path) -> None:
    deadline = time.monotonic() + _LOCK_WAIT_S
    with suppress(OSError), (folder / ".lock").open() as lock:
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(0.05)


def _no_restarts_left(deaths: DeathCount) -> str:
    if deaths.max_restarts is None:
        return "That has kept happening before a new checkpoint. Put the fault right, and resume."
    return f"The run has used its {deaths.max_restarts} restarts (environment.max_restarts)."


def _fork() -> tuple[int, int, int] | None:
    """Fork. Return the child's id and the parent's ends of two pipes or, in the child, None."""
    global _notes
    notes_in, notes_out = os.pipe()
    lifeline_in, lifeline_out = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)  # until the parent can pass them on
    pid = os.fork()
    for descriptor in (notes_out, lifeline_in) if pid else (notes_in, lifeline_out):
        os.close(descriptor)
    if pid:
        return pid, notes_in, lifeline_out
    os.setsid()  # or Ctrl-C would come from the terminal too, and count as a second
    _notes = notes_out
    threading.Thread(target=_die_with_parent, args=[lifeline_in], daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
    return None


def _die_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGKILL)


def _wait_for(pid: int, notes: int, lifeline: int) -> tuple[int, bool, list | None]:
    """Return the child's status, whether it was told to stop, and the run that it noted."""
    received = set()

    def pass_on(number: int, _frame: object) -> None:
        received.add(number)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP if number == signal.SIGTSTP else number)
        if number == signal.SIGTSTP:
            os.kill(os.getpid(), signal.SIGSTOP)

    heeded = [x for x in _PASSED_ON if x != signal.SIGHUP or signal.getsignal(x) != signal.SIG_IGN]
    previous = {number: signal.signal(number, pass_on) for number in heeded}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    for number, handler in previous.items():
        signal.signal(number, handler)
    os.close(lifeline)
    os.set_blocking(notes, False)  # a process that the child forked may still hold the other end
    with open(notes, "rb") as pipe:
        note = json.loads((pipe.read() or b"null").splitlines()[0])
    return status, not received.isdisjoint({*STOP_SIGNALS, signal.SIGQUIT}), note


def _exit_as(status: int) -> NoReturn:
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)
