"""A supervised child's side: it reports to its parent, and exits when the parent has gone."""

import faulthandler
import json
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

from rollcast.runtime.errors import explain

GRACE_S = 3.0
"""How long a child may take to close its environments."""


class Channel:
    """JSON documents between a parent and its child."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.fileno = connection.fileno
        self.close = connection.close

    def send(self, document: dict[str, Any]) -> None:
        # A dead peer is noticed by whoever reads next.
        with suppress(ConnectionError):
            self._connection.send_bytes(json.dumps(document).encode())

    def receive(self, timeout_s: float | None = 0.0) -> Any:
        """Return the next document, or None after `timeout_s`. Raise EOFError once closed."""
        if self._connection.poll(timeout_s):
            return json.loads(self._connection.recv_bytes())
        return None


def when_parent_goes(act: Callable[[], None]) -> None:
    """Call `act` on a thread once standard input closes. Other code gets an empty input."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        act()

    threading.Thread(target=watch, daemon=True).start()


def set_watchdog(seconds: float) -> None:
    """End this process, even inside native code, unless called again with 0 in time."""
    signal.setitimer(signal.ITIMER_REAL, seconds)


def run_child(main: Callable[[dict[str, Any], Channel], None]) -> None:
    """Run `main(spec, parent)` as the whole of a `children.Child` process."""
    parent = Channel(Connection(int(sys.argv[1])))
    os.set_inheritable(parent.fileno(), False)
    birth = parent.receive(None)

    def tidy_up() -> None:
        if birth["scratch"] and os.getppid() != birth["parent"]:
            shutil.rmtree(birth["scratch"], ignore_errors=True)

    def leave() -> None:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_S)
        tidy_up()
        os.killpg(0, signal.SIGKILL)

    def unwind(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)  # the log then shows where a step hung
    when_parent_goes(leave)
    try:
        main(birth["spec"], parent)
    except Exception as error:
        parent.send({"error": explain(error)})
    finally:
        tidy_up()
