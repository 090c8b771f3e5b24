"""A rank's side of its actors: credits and weights go out, rollouts and faults come in."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from rollcast.actors.job import Job
from rollcast.actors.messages import Delivery
from rollcast.agents.interface import Named
from rollcast.learner.credits import Ledger
from rollcast.proto.codec import Message
from rollcast.proto.sockets import Listener, Request

_START_UP_S = 30.0
"""Allowed on top of a step's time-out before a silent actor is replaced."""


class Crew(Protocol):
    """Whatever keeps a rank's actor processes running."""

    tokens: list[str]
    """What each actor joins with. A replacement has a new one."""

    def losses(self) -> list[tuple[int, str]]:
        """Return each actor that has ended, with the cause."""

    def replace(self, actor: int) -> None: ...


class Fault(NamedTuple):
    cause: str
    fatal: bool = False


@dataclass
class _Seat:
    groups: Sequence[int]
    peer: bytes | None = None
    heard: float = 0.0
    versions: set[int] = field(default_factory=set)


class Feed:
    def __init__(self, listener: Listener, crew: Crew, job: Job, ledger: Ledger) -> None:
        self._listener, self._crew, self._job = listener, crew, job
        self._ledger, groups, actors = ledger, ledger.groups, len(crew.tokens)
        self._seats = [_Seat(groups[actor::actors]) for actor in range(actors)]
        self._weights: dict[int, Named] = {}
        self.version = -1
        self.faults: list[Fault] = []
        """Those that nobody has yet taken from this list."""

    @property
    def ready(self) -> bool:
        return self._ledger.ready

    def actor_of(self, group: int) -> int:
        return next(actor for actor, seat in enumerate(self._seats) if group in seat.groups)

    def publish(self, weights: Named) -> None:
        self.version += 1
        oldest = self._ledger.oldest_version
        self._weights = {v: kept for v, kept in self._weights.items() if v >= oldest}
        self._weights[self.version] = weights
        self.serve()

    def take(self) -> list[Delivery]:
        return self._ledger.take()

    def serve(self, timeout_s: float = 0.0) -> None:
        """Read what has come, waiting up to `timeout_s` for it, and issue what credits are due."""
        if timeout_s and not self._listener.socket.poll(int(timeout_s * 1000)):
            self._check_actors()
        for request in iter(self._listener.receive, None):
            self._handle(request)
        for seat in self._seats:
            self._issue(seat)

    def _handle(self, request: Request) -> None:
        message = request.message
        if message.kind == "join" and (token := message.field("token", str)) in self._crew.tokens:
            self._seats[self._crew.tokens.index(token)].peer = request.peer
            self._listener.reply(request, Message("job", {"job": self._job.model_dump()}))
        seat = next((seat for seat in self._seats if seat.peer == request.peer), None)
        if seat is None:  # the last words of an actor that has been replaced
            return
        seat.heard = time.monotonic()
        if message.kind == "rollout":
            self._ledger.deliver(Delivery.from_message(message))
        elif message.kind == "fault":
            group, cause = message.field("group", int), message.field("cause", str)
            self._ledger.fault(group)
            self.faults.append(
                Fault(f"Group {group} failed: {cause}", message.field("fatal", bool))
            )

    def _issue(self, seat: _Seat) -> None:
        for group in seat.groups:
            if seat.peer and (credit := self._ledger.issue(group, self.version)):
                oldest = self._ledger.oldest_version
                weights = {} if credit.version in seat.versions else self._weights[credit.version]
                seat.versions = {v for v in seat.versions if v >= oldest} | {credit.version}
                seat.heard = time.monotonic()
                self._listener.send(seat.peer, credit.to_message(weights, oldest))

    def _check_actors(self) -> None:
        losses = dict(self._crew.losses())
        for actor, seat in enumerate(self._seats):
            silence = time.monotonic() - seat.heard
            # With inline environments an actor may step each of its groups between heartbeats.
            patience = self._job.step_timeout_s * len(seat.groups) + _START_UP_S
            if silence > patience and any(map(self._ledger.is_out, seat.groups)):
                losses.setdefault(actor, f"Actor {actor} was silent for {silence:.0f} s.")
        for actor, cause in losses.items():
            groups = self._seats[actor].groups
            self._seats[actor] = _Seat(groups)
            for group in groups:
                self._ledger.fault(group)
            self.faults.append(Fault(cause))
            self._crew.replace(actor)
