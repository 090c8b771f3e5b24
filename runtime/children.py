"""Supervised child processes, from the parent's side. `lifeline` is the child's side.

A child's standard input is a pipe from its parent, which writes a byte to stop it. The pipe closes
if the parent dies in any way. The child exits on either, so no process outlives its parent.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, TypeVar

from rollcast.runtime.errors import RollcastError
from rollcast.runtime.imports import objects_for_child
from rollcast.runtime.lifeline import GRACE_S, Channel

# A child that inherited these variables and imported MPI would try to be its parent's rank.
_MPI_PREFIXES = ("PMI_", "PMIX_", "OMPI_", "HYDI_")
_THREAD_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_KILLS_WHILE_STARTING = 3

T = TypeVar("T")
_spares: dict[str, tuple[subprocess.Popen[bytes], Channel]] = {}


class KilledError(RollcastError):
    """A child was killed by SIGKILL, which may be no fault of its own."""


class Child:
    """A supervised process that runs `python -m module`, whose `run_child` call receives `spec`.

    If `module` is a list, it is the whole command, and that program must watch its standard input
    itself. The child removes the folder `scratch` if the parent dies without doing so.
    """

    def __init__(
        self,
        name: str,
        module: str | list[str],
        spec: dict[str, Any],
        *,
        scratch: Path | None = None,
        log: Path | None = None,
    ) -> None:
        self.name = name
        self._log = log
        spare = _spares.pop(module, None) if isinstance(module, str) else None
        self._process, self.channel = spare or _start(module, log)
        setup = {
            "spec": spec,
            "scratch": scratch and str(scratch),
            "log": spare and log and str(log),
            "objects": objects_for_child() if isinstance(module, str) else None,
        }
        self.channel.send(setup)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def status(self) -> int | None:
        """The exit status: None while the child runs, and negative if a signal ended it."""
        return self._process.poll()

    def interrupt(self, number: int = signal.SIGTERM) -> None:
        """Send the child a signal, without waiting for it to exit."""
        self._process.send_signal(number)

    def report(self, timeout_s: float | None = 0.0) -> dict[str, Any] | None:
        """Return the child's next report, or None after `timeout_s`.

        Raise RollcastError if the child has exited or has reported an error.
        """
        try:
            report = self.channel.receive(timeout_s)
        except (EOFError, ConnectionError):
            raise self._exit_error() from None
        if report is None and self._process.poll() is not None:
            raise self._exit_error()
        if report is not None and "error" in report:
            raise RollcastError(report["error"])
        return report

    def _exit_error(self) -> RollcastError:
        self._wait_then_kill(time.monotonic() + GRACE_S)
        status = self._process.returncode
        if status == -signal.SIGALRM:
            cause = "was stopped, as a step overran environment.step_timeout_s"
        elif status < 0:
            cause = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        else:
            cause = f"exited with status {status}"
        where = f" Its output is in {self._log}." if self._log else ""
        kind = KilledError if status == -signal.SIGKILL else RollcastError
        return kind(f"{self.name} {cause}.{where}")

    def _ask_to_exit(self) -> None:
        if (lifeline := self._process.stdin) and not lifeline.closed:
            with suppress(BrokenPipeError), lifeline:
                lifeline.write(b".")

    def _wait_then_kill(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0.0, deadline - time.monotonic()))
        # Kill the whole process group, since a simulator may have started processes of its own.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()


def started_despite_kills(wait: Callable[[], T], replace: Callable[[], object]) -> T:
    """Wait for a child to start, and replace it a few times if it is killed meanwhile.

    Any other failure is raised at once, since an environment that cannot be made will fail again.
    """
    for _ in range(_KILLS_WHILE_STARTING):
        with suppress(KilledError):
            return wait()
        replace()
    return wait()


def start_spare(module: str) -> None:
    """Start the next `Child` of `module` now, so that it imports while this process does."""
    _spares[module] = _start(module, None)


def discard_spares() -> None:
    """Kill each process from `start_spare` that no `Child` has taken."""
    while _spares:
        _, (process, channel) = _spares.popitem()
        with process:
            process.kill()
        channel.close()


def _start(module: str | list[str], log: Path | None) -> tuple[subprocess.Popen[bytes], Channel]:
    environment = dict.fromkeys(_THREAD_POOLS, "1") | {
        key: value for key, value in os.environ.items() if not key.startswith(_MPI_PREFIXES)
    }
    parent_end, child_end = Pipe()
    with child_end, log.open("ab") if log else nullcontext() as output:
        python = [sys.executable, "-P", "-u", "-m", str(module), str(child_end.fileno())]
        process = subprocess.Popen(
            python if isinstance(module, str) else module,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            pass_fds=[child_end.fileno()],
            # Ctrl-C then reaches only the parent, which stops its children in order.
            start_new_session=True,
        )
    return process, Channel(parent_end)


def stop_children(children: Iterable[Child], grace_s: float = GRACE_S) -> None:
    """Ask the children to exit, and kill any that are still running after `grace_s`."""
    children = list(children)
    for child in children:
        child._ask_to_exit()
    deadline = time.monotonic() + grace_s
    for child in children:
        child._wait_then_kill(deadline)
        child.channel.close()
