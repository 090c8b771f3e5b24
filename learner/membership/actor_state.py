"""What a rank knows about each of its actors, and how it divides its groups among them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from rollcast.proto.codec import Message
from rollcast.proto.network.shared_weights import WeightOffers

_AS_NEAR_S = 0.005
"""Round trips that differ by less than this count as equal."""


@dataclass(eq=False)
class ActorState:
    """One actor as its rank sees it: either started by the rank, or a guest started by a user."""

    number: int
    """The actor's number, which is unique in the whole run."""
    token: str | None = None
    """The secret by which an actor that the rank started identifies itself when it joins."""
    guest_host: str = ""
    """A guest's host name. Empty for an actor that the rank started."""
    peer: bytes | None = None
    """The actor's identity on the rank's socket, or None until it has joined."""
    last_heard: float = 0.0
    leaving: bool = False
    collecting: set[int] = field(default_factory=set)
    """The groups whose credits the actor holds."""
    versions: set[int] = field(default_factory=set)
    """The policy versions whose weights the actor already has."""

    round_trips: dict[str, float] = field(default_factory=dict)
    """The round trip to each server in seconds, if that was measured."""
    beside: str = ""
    """The server that a resident runs beside, and the only one that it reaches. Otherwise ""."""
    is_far: bool = False
    """Whether the actor's round trip to the rank is long enough to send credits ahead."""
    compresses: bool = False
    borrows: bool = False
    """Whether the actor gets its weights from another guest on its machine, not from the rank."""
    offers: WeightOffers = field(default_factory=WeightOffers)

    @classmethod
    def of_guest(cls, number: int, peer: bytes, ready: Message) -> Self:
        fields = ready.fields
        return cls(
            number,
            guest_host=ready.field("host", str),
            peer=peer,
            round_trips=fields.get("round_trips", {}),
            beside=fields.get("beside", ""),
            is_far=bool(fields.get("beside") or fields.get("far")),
            compresses=fields.get("compress") is True and "beside" not in fields,
            borrows=fields.get("borrows") is True,
        )

    def round_trip_to(self, server: str) -> float:
        if self.beside:
            return 0.0 if server == self.beside else math.inf
        return self.round_trips.get(server, 0.0)

    @property
    def is_guest(self) -> bool:
        return bool(self.guest_host)

    @property
    def name(self) -> str:
        return f"Actor {self.number}" + (f" on {self.guest_host}" if self.is_guest else "")

    @property
    def state(self) -> str:
        if self.peer is None:
            return "starting"
        if self.leaving:
            return "leaving"
        return "collecting" if self.collecting else "waiting"


def assign_groups(
    groups: Sequence[int], actors: Sequence[ActorState], servers: Mapping[int, str]
) -> dict[int, ActorState]:
    """Give each group to the least busy of the actors that are nearest to its server.

    Guests come first, since they take work off the learner's cores.
    """
    staying = [actor for actor in actors if not actor.leaving]
    staying.sort(key=lambda actor: not actor.is_guest)
    load = Counter[ActorState]()
    assigned = {}
    for group in groups:
        trips = {actor: actor.round_trip_to(servers.get(group, "")) for actor in staying}
        nearest = [actor for actor in staying if trips[actor] <= min(trips.values()) + _AS_NEAR_S]
        assigned[group] = min(nearest, key=load.__getitem__)
        load[assigned[group]] += 1
    return assigned
