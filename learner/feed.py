"""A rank's side of its actors: credits and weights go out, rollouts and faults come in."""

import time
from collections.abc import Iterator
from typing import Any, Protocol

from rollcast.actors.messages import RolloutResult
from rollcast.agents.interface import NamedArrays
from rollcast.learner.actor_state import ActorState, assign_groups
from rollcast.learner.credits import Ledger
from rollcast.learner.events import Event
from rollcast.learner.join_handler import JoinHandler
from rollcast.learner.outages import Outages
from rollcast.proto.codec import Message
from rollcast.proto.sockets import Listener, Request, error_reply
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import START_UP_S
from rollcast.runtime.stopwatch import Stopwatch

_CHECK_EVERY_S = 0.25
_FAREWELL_MS = 500


class Supervisor(Protocol):
    """Whatever keeps a rank's own processes running."""

    tokens: dict[int, str]
    """What each actor joins with, by its number. A replacement has a new one."""

    def exited_actors(self) -> dict[int, str]:
        """Return each actor that has ended, with the cause."""

    def replace(self, actor: int) -> None: ...

    def restart_servers(self) -> dict[str, str]:
        """Start each of the rank's env servers that has ended, and return the cause by address."""


class Feed:
    def __init__(
        self,
        listener: Listener,
        supervisor: Supervisor,
        join_handler: JoinHandler,
        ledger: Ledger,
        outages: Outages,
        guest_numbers: Iterator[int],
        stopwatch: Stopwatch,
    ) -> None:
        self._stopwatch = stopwatch
        self._listener = listener
        self._supervisor = supervisor
        self._join_handler = join_handler
        self._ledger = ledger
        self._outages = outages
        self._guest_numbers = guest_numbers
        self._seats: list[ActorState] = []
        self._reseat(
            [ActorState(number, last_heard=time.monotonic()) for number in supervisor.tokens]
        )
        self._weights: dict[int, NamedArrays] = {}
        self._next_check = 0.0
        self._absence = ""
        self.version = -1
        self.actor_of: dict[int, int] = {}
        """Who collected each group's latest rollout."""
        self.events: list[Event] = []
        """Those that nobody has yet taken from this list."""

    @property
    def ready(self) -> bool:
        return self._ledger.ready

    def roll_call(self) -> list[dict[str, Any]]:
        sharers = list(self._shares.values())
        return [{"name": s.name, "state": s.state, "groups": sharers.count(s)} for s in self._seats]

    def publish(self, weights: NamedArrays) -> None:
        self.version += 1
        oldest = self._ledger.oldest_version
        self._weights = {v: kept for v, kept in self._weights.items() if v >= oldest}
        self._weights[self.version] = weights
        self.serve()

    def take(self) -> list[RolloutResult]:
        return self._ledger.take()

    def serve(self, timeout_s: float = 0.0) -> None:
        """Read what has come, waiting up to `timeout_s` for it, and issue what credits are due."""
        if timeout_s:
            self._listener.socket.poll(int(timeout_s * 1000))
        with self._stopwatch("wire"):
            for request in iter(self._listener.receive, None):
                self._handle(request)
        if (now := time.monotonic()) >= self._next_check:
            self._next_check = now + _CHECK_EVERY_S
            self._check_actors(now)
            self._check_servers(now)
        for group, seat in self._shares.items():
            if seat.peer and group not in self._outages.since:
                self._issue(group, seat, seat.peer)

    def close(self) -> None:
        for seat in self._seats:
            if seat.peer:
                self._listener.send(seat.peer, Message("bye"))
            if seat.guest:
                self._listener.socket.linger = _FAREWELL_MS

    def _handle(self, request: Request) -> None:
        message = request.message
        seat = next((seat for seat in self._seats if seat.peer == request.peer), None)
        if seat is None:
            self._meet(request)
            return
        seat.last_heard = time.monotonic()
        if message.kind == "rollout":
            delivery = RolloutResult.from_message(message)
            self._ledger.deliver(delivery)
            self.actor_of[delivery.group] = seat.number
            seat.out.discard(delivery.group)
        elif message.kind == "fault" and seat.guest and self._only_it_is_cut_off(message):
            self._listener.send(request.peer, Message("rejoin"))
            self._lose(seat, f"{seat.name} cannot reach an env server that its rank can.")
        elif message.kind == "fault":
            seat.out.discard(message.field("group", int))
            self._note_fault(message)
        elif message.kind == "fatal":
            self.events.append(Event(message.field("cause", str), "fatal"))
        elif message.kind == "leave":
            seat.leaving = True
            self._reseat(self._seats)

    def _meet(self, request: Request) -> None:
        message = request.message
        try:
            if message.kind == "ready":
                guest = ActorState(
                    next(self._guest_numbers), message.field("host", str), request.peer
                )
                self._reseat([*self._seats, guest])
                self.events.append(Event(f"{guest.name} has joined.", "news"))
            elif message.kind in ("alive", "rollout", "fault", "leave"):  # from one given up on
                self._listener.send(request.peer, Message("rejoin"))
            else:
                self._listener.reply(
                    request, self._join_handler.answer(message, self._outages.present)
                )
        except RollcastError as error:
            self._listener.reply(request, error_reply(error))
        for seat in self._seats:
            if (
                not seat.guest
                and message.fields.get("token") == self._supervisor.tokens[seat.number]
            ):
                seat.peer = request.peer

    def _only_it_is_cut_off(self, fault: Message) -> bool:
        group = fault.field("group", int)
        now = time.monotonic()
        return fault.field("link", str) == "unreachable" and self._outages.answers(group, now)

    def _note_fault(self, message: Message) -> None:
        group = message.field("group", int)
        cause = message.field("cause", str)
        self._ledger.fault(group)
        link = message.field("link", str)
        server = self._outages.servers[group] if link else ""
        self.events.append(
            Event(f"Group {group} failed: {cause}", "fault", server, f"{link} {group}")
        )
        if link == "unreachable":
            self._ledger.free = True  # in step, no round could be made without it
            self._outages.since[group] = time.monotonic()
            self._absence = cause
            if self._outages.present:
                news = f"Going on without group {group} until {server} answers."
                self.events.append(Event(news, "news"))

    def _issue(self, group: int, seat: ActorState, peer: bytes) -> None:
        if credit := self._ledger.issue(group, self.version):
            oldest = self._ledger.oldest_version
            weights = {} if credit.version in seat.versions else self._weights[credit.version]
            seat.versions = {v for v in seat.versions if v >= oldest} | {credit.version}
            seat.last_heard = time.monotonic()
            seat.out.add(group)
            with self._stopwatch("weight delivery"):
                self._listener.send(peer, credit.to_message(weights, oldest))

    def _check_actors(self, now: float) -> None:
        ended = self._supervisor.exited_actors()
        for seat in self._seats:
            # With inline environments an actor may step each of its groups between heartbeats.
            patience = self._join_handler.job.step_timeout_s * max(1, len(seat.out)) + START_UP_S
            if not seat.guest and seat.number in ended:
                self._lose(seat, ended[seat.number])
            elif (seat.out or not seat.peer) and now - seat.last_heard > patience:
                self._lose(seat, f"{seat.name} was silent for {now - seat.last_heard:.0f} s.")
            elif seat.guest and seat.peer:
                done = seat.leaving and not seat.out
                there = self._listener.send(seat.peer, Message("bye" if done else "ping"))
                if done:
                    self._reseat([other for other in self._seats if other is not seat])
                    self.events.append(Event(f"{seat.name} has left.", "news"))
                elif not there:
                    self._lose(seat, f"{seat.name} died, or the link to it was cut.")

    def _lose(self, seat: ActorState, cause: str) -> None:
        """Served groups that were between rollouts lose nothing. Inline ones were in the actor."""
        inline = not self._outages.servers
        for group in self._ledger.groups:
            if group in seat.out or (inline and self._shares[group] is seat):
                self._ledger.fault(group)
        self.events.append(Event(cause, "fault"))
        if seat.guest:
            self._reseat([other for other in self._seats if other is not seat])
        else:
            self._supervisor.replace(seat.number)
            successor = ActorState(seat.number, last_heard=time.monotonic())
            self._reseat([successor if other is seat else other for other in self._seats])

    def _reseat(self, seats: list[ActorState]) -> None:
        self._seats = seats
        self._shares = assign_groups(self._ledger.groups, seats)

    def _check_servers(self, now: float) -> None:
        for server, cause in self._supervisor.restart_servers().items():
            self.events.append(Event(cause, "fault", server, "ended"))
        for group in self._outages.take_returned():
            self.events.append(Event(f"Group {group} is back.", "news"))
        if self._outages.hopeless(now):
            text = f"Nothing is left to collect from. {self._absence}"
            if len(set(self._join_handler.job.servers)) > len(set(self._outages.servers.values())):
                text += " One rank had no group on another server: lower environment.group_size."
            self.events.append(Event(text, "fatal"))
