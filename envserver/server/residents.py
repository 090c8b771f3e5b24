"""Starts an actor beside the workers for each rank that asks, and relays between the two."""

import itertools
import logging
from importlib.util import find_spec
from pathlib import Path

import zmq

from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message
from rollcast.proto.network.shared_weights import WeightCache
from rollcast.proto.sockets import Listener, Request
from rollcast.runtime.children import Child, stop_children
from rollcast.runtime.errors import RollcastError

log = logging.getLogger(__name__)
PACKAGES = "numba", "threadpoolctl", "google-crc32c"
"""The packages that an actor beside the workers needs, beyond the server's own."""


def missing_packages() -> list[str]:
    """Return those of `PACKAGES` that are not installed."""
    return [name for name in PACKAGES if not find_spec(name.replace("-", "_"))]


class _Resident:
    def __init__(self, request: Request, server: Address, path: Path) -> None:
        self.rank = request.message.field("rank", int)
        self.compresses = request.message.fields.get("compress") is True
        name = request.message.field("name", str)
        self.listener = Listener(Address(path=str(path)))
        self.peer = b""
        spec = {"rank": str(self.listener.address), "server": str(server), "name": name}
        title = f"Rank {self.rank}'s actor"
        self.child = Child(title, "rollcast.actors.resident", spec, scratch=path.parent)

    def close(self) -> None:
        stop_children([self.child], grace_s=0)  # it owns nothing
        self.listener.close()


class Residents:
    def __init__(self, listener: Listener, folder: Path) -> None:
        self._listener = listener
        self._paths = (folder / f"resident-{number}" for number in itertools.count())
        self._by_peer: dict[bytes, _Resident] = {}
        self._weights = WeightCache()

    @property
    def sockets(self) -> list[zmq.Socket]:
        return [resident.listener.socket for resident in self._by_peer.values()]

    def start(self, request: Request) -> None:
        """Start an actor for the rank that sent an `attend` request, in place of its last one."""
        rank = request.message.field("rank", int)
        for peer in [peer for peer, x in self._by_peer.items() if x.rank == rank]:
            self._end(peer)
        own = self._listener.address
        server = own if own.from_outside == own else Address("127.0.0.1", own.port)
        self._by_peer[request.peer] = _Resident(request, server, next(self._paths))
        log.info("Acting here for rank %d.", rank)

    def took(self, request: Request) -> bool:
        """Queue a message for the sender's actor, and return whether the sender has one."""
        if request.peer in self._by_peer:
            self._weights.receive(*request)
        return request.peer in self._by_peer

    def relay(self) -> None:
        """Forward messages between ranks and actors. End an actor that fails or loses its rank."""
        for peer, resident in list(self._by_peer.items()):
            is_heard = True
            for sent in iter(resident.listener.receive, None):
                resident.peer = sent.peer
                is_heard &= self._listener.send(peer, sent.message, compress=resident.compresses)
            try:
                resident.child.report()
            except RollcastError as error:
                self._listener.send(peer, Message("gone", {"cause": str(error)}))
                is_heard = False
            if not is_heard:
                self._end(peer)
        for peer, message in self._weights.take():
            if message.kind == "offered":
                self._listener.send(peer, message)
            else:
                self._by_peer[peer].listener.send(self._by_peer[peer].peer, message)

    def close(self) -> None:
        for peer in list(self._by_peer):
            self._end(peer)

    def _end(self, peer: bytes) -> None:
        self._by_peer.pop(peer).close()
        self._weights.forget(peer)
