"""Lets a run's guests on one machine share the weights, so that each version crosses the link once.

The first to join is sent them, and lends them. The others are sent only their digests.
"""

import os
import threading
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
"""A lender that has no group to collect for is sent no weights."""
_WAITING_TICK_MS = 1


class Lender:
    """Answers each borrower on a thread, as soon as the weights that it wants have come."""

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
        while not self._done.is_set():
            self._listener.socket.poll(_WAITING_TICK_MS if waiting else int(1000 * TICK_S))
            waiting |= {x.peer: x for x in iter(self._listener.receive, None)}
            for weights in self._arrived.copy():
                for peer in [p for p, x in waiting.items() if x.message.kind == weights.kind]:
                    self._listener.reply(waiting.pop(peer), weights)


class Borrower:
    """Fills in the weights of each offer. Once its lender fails, it has its rank send them."""

    def __init__(self, rank: Connection, address: Address) -> None:
        self._rank = rank
        self._lender = Connection(address)
        self._overtaken: deque[Message] = deque()
        """What the rank sent before weights that were being waited for."""

    def receive(self) -> Message | None:
        message = self._overtaken.popleft() if self._overtaken else self._rank.receive()
        if not message or "offer" not in message.fields:
            return message
        lent = None
        if not self._lender.socket.closed:
            with suppress(RollcastError):
                lent = wait_for(self._lender.ask(Message(message.field("offer", str)), _PATIENCE_S))
        self._rank.send(Message("offered", {"wanted": not lent}))
        try:
            weights = lent or self._from_rank()
        except NoReplyError:
            return Message("rejoin")
        return message._replace(arrays={**weights.arrays, **message.arrays})

    def close(self) -> None:
        self._lender.close()

    def _from_rank(self) -> Message:
        self.close()
        while not (message := self._rank.receive()) or message.kind != "weights":
            if message and message.kind == "rejoin":
                raise NoReplyError("The rank has dropped this guest.")
            if message:
                self._overtaken.append(message)
            elif not self._rank.socket.poll(int(1000 * TICK_S)):
                self._rank.check()
        return message


def meet_neighbours(rank: Connection, run: str) -> Lender | Borrower:
    name = f"rollcast-{os.geteuid()}-{zlib.crc32(run.encode()):08x}"
    address = Address(path=str(Path(short_temporary_folder(), name)))
    try:
        return Lender(rank, address)
    except RollcastError:
        return Borrower(rank, address)
