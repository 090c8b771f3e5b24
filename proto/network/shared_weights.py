"""Lets the ranks that act on one server send it each version of the weights once between them.

A credit names its weights by their digest. The server tells each rank whether it wants them.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from rollcast.proto.codec import Message, prefixed, unprefixed
from rollcast.runtime.files import digest

KEPT_VERSIONS = 4


def weights_in(message: Message) -> dict[str, np.ndarray]:
    return prefixed("weights", unprefixed("weights", message.arrays))


class WeightOffers:
    """Offers a rank's weights by their digest, and keeps them until the offer is answered."""

    def __init__(self) -> None:
        self._offered: deque[dict[str, np.ndarray]] = deque()

    def offer(self, message: Message) -> Message:
        """Return the message with a digest in place of any weights."""
        if not (weights := weights_in(message)):
            return message
        self._offered.append(weights)
        others = {name: array for name, array in message.arrays.items() if name not in weights}
        return Message(message.kind, {**message.fields, "offer": digest(*weights.values())}, others)

    def answer(self, reply: Message) -> Message | None:
        """Take the reply to the oldest offer, and return its weights if they are wanted."""
        weights = self._offered.popleft()
        return Message("weights", {}, weights) if reply.field("wanted", bool) else None


@dataclass
class _Inbox:
    messages: deque[Message] = field(default_factory=deque)
    fetching: str = ""
    """The digest of the weights that this rank has been asked for."""


class WeightCache:
    """A server's cache of weights. It holds each rank's messages, in order, until those arrive."""

    def __init__(self) -> None:
        self._inboxes: dict[bytes, _Inbox] = {}
        self._versions: dict[str, dict[str, np.ndarray]] = {}

    def receive(self, peer: bytes, message: Message) -> None:
        inbox = self._inboxes.setdefault(peer, _Inbox())
        if message.kind != "weights":
            inbox.messages.append(message)
        elif inbox.fetching:
            self._versions[inbox.fetching] = dict(message.arrays)

    def forget(self, peer: bytes) -> None:
        """Drop a rank's messages. Another is then asked for any weights that it owed."""
        self._inboxes.pop(peer, None)

    def take(self) -> Iterator[tuple[bytes, Message]]:
        """Yield each rank's messages whose weights have arrived, and the replies to its offers."""
        for peer, inbox in self._inboxes.items():
            while inbox.messages:
                message = inbox.messages[0]
                if digest := str(message.fields.get("offer", "")):
                    if digest not in self._versions:
                        if all(other.fetching != digest for other in self._inboxes.values()):
                            inbox.fetching = digest
                            yield peer, Message("offered", {"wanted": True})
                        break
                    if not inbox.fetching:
                        yield peer, Message("offered", {"wanted": False})
                    inbox.fetching = ""
                    message = message._replace(arrays=self._versions[digest] | dict(message.arrays))
                inbox.messages.popleft()
                yield peer, message
        self._versions = dict(list(self._versions.items())[-KEPT_VERSIONS:])
