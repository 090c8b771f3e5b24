"""A supervised child's side: it reports to its parent, and exits when the parent has gone."""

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
from typing import Any

import msgpack

from rollcast.runtime.errors import explain

GRACE_S = 3.0
"""How long a child may take to close its environments."""
START_UP_S = 30.0
"""How long a child may take to start, on top of any time-out for its work."""
_NUDGES = 30
_SCRATCH = "ROLLCAST_SCRATCH"


class Channel:
    """Plain documents between a parent and its child."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.fileno = connection.fileno
        self.close = connection.close

    def send(self, document: dict[str, Any]) -> None:
        # A dead peer is noticed by whoever reads next.
        with suppress(ConnectionError):
            self._connection.send_bytes(msgpack.packb(document))

    def receive(self, timeout_s: float | None = 0.0) -> Any:
        """Return the next document, or None after `timeout_s`. Raise EOFError once closed."""
        if self._connection.poll(timeout_s):
            return msgpack.unpackb(self._connection.recv_bytes(), strict_map_key=False)
        return None


def when_parent_goes(act: Callable[[bool], None]) -> None:
    """Call `act(died)` on a thread once standard input ends. Other code gets an empty input."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=lambda: act(not os.read(lifeline, 1)), daemon=True).start()


def set_watchdog(seconds: float) -> None:
    """End this process, even inside native code, unless called again with 0 in time."""
    signal.setitimer(signal.ITIMER_REAL, seconds)


def watchdog_left() -> float:
    """Return the seconds before it ends this process, or 0 if it is off."""
    return signal.getitimer(signal.ITIMER_REAL)[0]


def inherited_scratch() -> str | None:
    """Return a folder that will be removed even if this process is killed, if it was given one."""
    return os.environ.get(_SCRATCH)


def run_child(main: Callable[[dict[str, Any], Channel], None]) -> None:
    """Run `main(spec, parent)` as the whole of a `children.Child` process."""
    parent = Channel(Connection(int(sys.argv[1])))
    os.set_inheritable(parent.fileno(), False)
    birth = parent.receive(None)
    orphaned = threading.Event()
    parted = threading.Event()
    if birth["scratch"]:
        os.environ[_SCRATCH] = birth["scratch"]

    def tidy_up() -> None:
        parted.wait(0.2)  # a parent's death may show on the channel first
        if birth["scratch"] and orphaned.is_set():
            shutil.rmtree(birth["scratch"], ignore_errors=True)

    def leave(died: bool) -> None:
        if died:
            orphaned.set()
        parted.set()
        # Again and again, since a signal that comes just before a blocking call does not end it.
        for _ in range(_NUDGES):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(GRACE_S / _NUDGES)
        tidy_up()
        os.killpg(0, signal.SIGKILL)

    def unwind(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # Slurm sends a rank's to its children too
        signal.signal(number, lambda *_: None)
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)  # the log then shows where a step hung
    when_parent_goes(leave)
    try:
        main(birth["spec"], parent)
    except Exception as error:
        parent.send({"error": explain(error)})
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        tidy_up()
