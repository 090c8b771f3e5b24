"""Connects a rank to its actor on an env server, which the rank then treats as any other.

The rank dials the server, as for everything else. So it needs no port of its own to be open.
"""

import logging
import threading
from contextlib import closing, suppress

import zmq

from rollcast.deploy.network.routes import Route
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message
from rollcast.proto.connection import TICK_S, Connection
from rollcast.proto.network.shared_weights import WeightOffers
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.stopwatch import Stopwatch

log = logging.getLogger(__name__)
_RETRY_S = 0.5
_CONNECT_S = 60.0
_MOST_FAILED_STARTS = 3


class Tunnel:
    """Relays between a rank and its actor on a server, from a thread. It replaces a lost actor."""

    def __init__(
        self, route: Route, run: str, rank: int, listening: Address, stopwatch: Stopwatch
    ) -> None:
        self._route = route
        self._request = {"run": run, "rank": rank, "name": route.server}
        self._listening = listening
        self._stopwatch = stopwatch
        self._failed_starts = 0
        self.is_starting = True
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._attend_until_closed, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        self._thread.join()

    def _attend_until_closed(self) -> None:
        while self._failed_starts < _MOST_FAILED_STARTS and not self._done.is_set():
            with (
                suppress(RollcastError),
                closing(Connection(Address.parse(self._route.server))) as far,
            ):
                far.compresses = self._route.speed.is_narrow
                # Asking a busy server again would only start its resident again.
                for _ in far.ask(Message("attend", self._request), _CONNECT_S, patient=True):
                    if self._done.wait(TICK_S / 10):
                        return
                with closing(Connection(self._listening)) as near:  # closing it drops the guest
                    self._relay(far, near)
            self.is_starting = False
            self._done.wait(_RETRY_S)

    def _relay(self, far: Connection, near: Connection) -> None:
        self._failed_starts += 1
        is_dismissed = False
        offers = WeightOffers()
        while not self._done.is_set():
            poller = zmq.Poller()
            for connection in (far, near):
                connection.check()
                poller.register(connection.socket, zmq.POLLIN)
            poller.poll(int(1000 * TICK_S))
            for message in iter(near.receive, None):
                far.send(offers.offer(message) if self._route.shares_weights else message)
                is_dismissed |= message.kind == "bye"
            for message in iter(far.receive, None):
                if message.kind == "gone":
                    if is_dismissed:
                        self._done.set()
                    else:
                        log.warning("On %s: %s", self._route.server, message.fields.get("cause"))
                    return
                if message.kind != "offered":
                    near.send(message)
                elif weights := offers.answer(message):
                    far.send(weights)
                if message.kind == "ready":
                    self._failed_starts = 0
                    self.is_starting = False
            self._stopwatch.count_bytes(far.take_bytes())
