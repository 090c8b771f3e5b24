"""Supervised child processes, from the parent's side. `lifeline` is the child's side.

A child's standard input is a pipe from its parent, which writes a byte to stop it. The pipe closes
if the parent dies in any way. The child exits on either, so no process outlives its parent.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import GRACE_S, Channel

# With these, a child that imports MPI would try to be its parent's rank.
_MPI_PREFIXES = ("PMI_", "PMIX_", "OMPI_", "HYDI_")
_THREAD_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Child:
    """Runs `python -m module`, whose `lifeline.run_child` receives `spec`.

    Given a whole command instead, it runs that, which must watch its standard input itself.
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
        """`scratch` is a folder that the child removes if the parent dies without doing so."""
        self.name = name
        self._log = log
        environment = dict.fromkeys(_THREAD_POOLS, "1") | {
            key: value for key, value in os.environ.items() if not key.startswith(_MPI_PREFIXES)
        }
        ours, theirs = Pipe()
        with theirs, log.open("ab") if log else nullcontext() as output:
            python = [sys.executable, "-P", "-u", "-m", str(module), str(theirs.fileno())]
            self._process = subprocess.Popen(
                python if isinstance(module, str) else module,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=[theirs.fileno()],
                # Ctrl-C then reaches only the parent, which stops its children in order.
                start_new_session=True,
            )
        self.channel = Channel(ours)
        self.channel.send({"spec": spec, "scratch": str(scratch) if scratch else None})

    @property
    def pid(self) -> int:
        return self._process.pid

    def interrupt(self) -> None:
        """Ask it to stop, in its own time."""
        self._process.terminate()

    def report(self, timeout_s: float | None = 0.0) -> dict[str, Any] | None:
        """Return the child's next report, or None if there is none yet. Raise if it has ended."""
        try:
            report = self.channel.receive(timeout_s)
        except (EOFError, ConnectionError):
            raise RollcastError(self._obituary()) from None
        if report is None and self._process.poll() is not None:
            raise RollcastError(self._obituary())
        if report is not None and "error" in report:
            raise RollcastError(report["error"])
        return report

    def _obituary(self) -> str:
        self._wait(time.monotonic() + GRACE_S)
        status = self._process.returncode
        if status == -signal.SIGALRM:
            fate = "was stopped, as a step overran environment.step_timeout_s"
        elif status < 0:
            fate = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        else:
            fate = f"exited with status {status}"
        return f"{self.name} {fate}." + (f" Its output is in {self._log}." if self._log else "")

    def _release(self) -> None:
        if (lifeline := self._process.stdin) and not lifeline.closed:
            with suppress(BrokenPipeError), lifeline:
                lifeline.write(b".")

    def _wait(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0.0, deadline - time.monotonic()))
        # The whole group, since a simulator may have started processes of its own.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()


def stop_children(children: Iterable[Child], grace_s: float = GRACE_S) -> None:
    """Ask them all to exit, and kill those that have not within `grace_s`."""
    children = list(children)
    for child in children:
        child._release()
    deadline = time.monotonic() + grace_s
    for child in children:
        child._wait(deadline)
        child.channel.close()
