"""Lets a run's guests on one machine share the weights, so that each version crosses the link once.

The first to join is sent them, and lends them. The others are sent only their digests.
"""

import os
import threading
import time
import zlib
from collections import deque
from contextlib import suppress
from pathlib import Path

from rollcast.proto.addresses import Address, short_temporary_folder
from rollcast.proto.codec import Message
from rollcast.proto.connection import TICK_S, Connection, NoReplyError, wait_for
from rollcast.proto.network.shared_weights import KEPT_VERSIONS, weights_in
from rollcast.proto.sockets import Listener, Request
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import digest

_PATIENCE_S = 30.0
"""How long a borrower waits for weights, which a lender with no group is never sent."""
_WAITING_TICK_MS = 1
_ENDINGS = "bye", "rejoin"


class Lender:
    """Reads a guest's messages, and passes their weights to this machine's other guests."""

    def __init__(self, rank: Connection, address: Address) -> None:
        self._rank = rank
        self._listener = Listener(address)
        self._arrived: deque[Message] = deque(maxlen=KEPT_VERSIONS)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._lend, daemon=True)
        self._thread.start()

    def receive(self) -> Message | None:
        if (message := self._rank.receive()) and (weights := weights_in(message)):
            self._arrived.append(Message(digest(*weights.values()), {}, weights))
        return message

    def close(self) -> None:
        self._done.set()
        self._thread.join()
        self._listener.close()

    def _lend(self) -> None:
        waiting: dict[bytes, Request] = {}
        last_asked = 0.0
        while not self._done.is_set():
            self._listener.socket.poll(_WAITING_TICK_MS if waiting else int(1000 * TICK_S))
            for request in iter(self._listener.receive, None):
                waiting[request.peer] = request
                last_asked = time.monotonic()
            if time.monotonic() > last_asked + _PATIENCE_S:
                waiting.clear()
            for weights in self._arrived.copy():
                for peer in [p for p, x in waiting.items() if x.message.kind == weights.kind]:
                    self._listener.reply(waiting.pop(peer), weights)


class Borrower:
    """Reads a guest's messages, and fetches their weights from the lender, or else the rank."""

    def __init__(self, rank: Connection, address: Address) -> None:
        self._rank = rank
        self._lender = Connection(address)
        self._overtaken: deque[Message] = deque()
        """The rank's messages that arrived during a wait for weights."""

    def receive(self) -> Message | None:
        message = self._overtaken.popleft() if self._overtaken else self._rank.receive()
        if not message or "offer" not in message.fields:
            return message
        lent = None
        if not self._lender.socket.closed:
            with suppress(RollcastError):
                lent = wait_for(self._lender.ask(Message(message.field("offer", str)), _PATIENCE_S))
        if lent and digest(*lent.arrays.values()) != message.fields["offer"]:
            lent = None
        self._rank.send(Message("offered", {"wanted": not lent}))
        weights = lent or self._from_rank()
        if weights.kind in _ENDINGS:
            return weights
        return message._replace(arrays={**weights.arrays, **message.arrays})

    def close(self) -> None:
        self._lender.close()

    def _from_rank(self) -> Message:
        """Wait for the rank to send the weights, and return them or a `bye` or `rejoin`."""
        self.close()
        with suppress(NoReplyError):
            while True:
                for message in iter(self._rank.receive, None):
                    if message.kind in ("weights", *_ENDINGS):
                        return message
                    self._overtaken.append(message)
                if not self._rank.socket.poll(int(1000 * TICK_S)):
                    self._rank.check()
        return Message("rejoin")


def meet_neighbours(rank: Connection, run: str) -> Lender | Borrower:
    name = f"rollcast-{os.geteuid()}-{zlib.crc32(run.encode()):08x}"
    address = Address(path=str(Path(short_temporary_folder(), name)))
    try:
        return Lender(rank, address)
    except RollcastError:
        return Borrower(rank, address)
