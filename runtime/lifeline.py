"""A supervised child's side: it reports to its parent, and exits when the parent has gone.

The lifeline is the child's standard input, a pipe that closes if the parent dies. `children` is the
parent's side.
"""

import faulthandler
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgpack

from rollcast.runtime.errors import explain
from rollcast.runtime.imports import adopt_objects
from rollcast.runtime.ownership import claim_process

GRACE_S = 3.0
"""How long a child may take to close its environments."""
START_UP_S = 30.0
"""How long a child may take to start, on top of any time-out for its work."""
_SIGTERM_REPEATS = 30
_SCRATCH_VARIABLE = "ROLLCAST_SCRATCH"


class Channel:
    """A two-way pipe between a parent and its child, which carries dicts as msgpack."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.fileno = connection.fileno
        self.close = connection.close

    def send(self, document: dict[str, Any]) -> None:
        # A dead peer is noticed by whoever reads next.
        with suppress(ConnectionError):
            self._connection.send_bytes(msgpack.packb(document, unicode_errors="surrogatepass"))

    def receive(self, timeout_s: float | None = 0.0) -> Any:
        """Return the next document, or None after `timeout_s`. Raise EOFError once closed."""
        if self._connection.poll(timeout_s):
            packed = self._connection.recv_bytes()
            return msgpack.unpackb(packed, strict_map_key=False, unicode_errors="surrogatepass")
        return None


def when_parent_goes(callback: Callable[[bool], None]) -> None:
    """Call `callback(died)` on a thread once the parent asks this process to stop, or dies.

    This takes over standard input, so any other code that reads it finds it empty.
    """
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=lambda: callback(not os.read(lifeline, 1)), daemon=True).start()


def set_watchdog(seconds: float) -> None:
    """End this process after `seconds`, even inside native code. Passing 0 cancels the timer."""
    signal.setitimer(signal.ITIMER_REAL, seconds)


def watchdog_left() -> float:
    """Return the seconds until the watchdog ends this process, or 0 if it is off."""
    return signal.getitimer(signal.ITIMER_REAL)[0]


def inherited_scratch() -> str | None:
    """Return the parent's scratch folder, if any. It is removed even if this process is killed."""
    return os.environ.get(_SCRATCH_VARIABLE)


def run_child(main: Callable[[dict[str, Any], Channel], None]) -> None:
    """Run `main(spec, parent)` in a `Child` process, and report any exception to the parent."""
    claim_process()
    parent = Channel(Connection(int(sys.argv[1])))
    os.set_inheritable(parent.fileno(), False)
    try:
        setup = parent.receive(None)
    except EOFError:  # a spare, whose parent has died
        return
    if setup["log"]:
        with Path(setup["log"]).open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
    adopt_objects(setup["objects"])
    orphaned = threading.Event()
    lifeline_ended = threading.Event()
    if setup["scratch"]:
        os.environ[_SCRATCH_VARIABLE] = setup["scratch"]

    def remove_scratch_if_orphaned() -> None:
        lifeline_ended.wait(0.2)  # a parent's death may show on the channel first
        if setup["scratch"] and orphaned.is_set():
            shutil.rmtree(setup["scratch"], ignore_errors=True)

    def stop(died: bool) -> None:
        if died:
            orphaned.set()
        lifeline_ended.set()
        # Repeat the signal, since one that comes just before a blocking call does not interrupt it.
        for _ in range(_SIGTERM_REPEATS):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(GRACE_S / _SIGTERM_REPEATS)
        remove_scratch_if_orphaned()
        os.killpg(0, signal.SIGKILL)

    def exit_on_signal(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, exit_on_signal)
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # Slurm sends a rank's to its children too
        signal.signal(number, lambda *_: None)
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)  # the log then shows where a step hung
    when_parent_goes(stop)
    try:
        main(setup["spec"], parent)
    except Exception as error:
        parent.send({"error": explain(error)})
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        remove_scratch_if_orphaned()
