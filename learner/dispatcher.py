"""Decides what a rank tells its actors, and what it does when an actor or a server fails.

There is no I/O here. Messages, facts and the time come in, and messages to send, actors to replace
and events come out. `Feed` connects this to a socket, a clock and the processes.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from rollcast.actors.messages import Credit, RolloutResult
from rollcast.agents.common.interface import NamedArrays
from rollcast.learner.credits import Failure, Ledger
from rollcast.learner.events import Event
from rollcast.learner.membership.actor_state import ActorState, assign_groups
from rollcast.learner.membership.join_handler import JoinHandler
from rollcast.learner.membership.outages import Outages
from rollcast.learner.steering import Changes
from rollcast.proto.codec import Message
from rollcast.proto.sockets import Request, error_reply
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import START_UP_S

_ANSWERS_TO_CREDITS = "rollout", "fault", "mismatch", "recovered"


class Outgoing(NamedTuple):
    """A message for an actor."""

    peer: bytes
    message: Message
    request_id: int = 0
    """The id of the request that this answers, or 0."""
    compress: bool = False


class CheckResult(NamedTuple):
    """The actors to replace and the messages to send, after a check on the actors."""

    to_replace: list[int]
    """The numbers of the actors to start again. Report each new one to `actor_started`."""
    to_send: list[Outgoing]
    """Pings and goodbyes for guests. Report each that cannot be sent to `send_failed`."""


class Dispatcher:
    """Gives a rank's actors credits and weights, and takes in their rollouts and faults.

    `now` is always in monotonic seconds.
    """

    def __init__(
        self,
        ledger: Ledger,
        outages: Outages,
        join_handler: JoinHandler,
        guest_numbers: Iterator[int],
        recording: Callable[[], NamedArrays] = dict,
        round_trips: dict[str, float] | None = None,
    ) -> None:
        """Start with no actors. `recording` returns the compiled acting to send with weights.

        `round_trips` has the seconds from this rank to each server.
        """
        self._round_trips = round_trips or {}
        self._recording = recording
        self.ledger = ledger
        self._outages = outages
        self._join_handler = join_handler
        self._guest_numbers = guest_numbers
        self._actors: list[ActorState] = []
        self._assigned: dict[int, ActorState] = {}
        """The actor that gets each group's next credit."""
        self._hosts: dict[int, ActorState] = {}
        """The rank's own actor that each inline group lives in. A guest steps the group there."""
        self._published: dict[int, tuple[NamedArrays, Changes]] = {}
        self._last_outage_cause = ""
        self._restarting: set[int] = set()
        """The groups that have delivered no rollout since their last fault."""
        self._retrying: set[int] = set()
        """The groups that have been recovered, and are retaking the steps that a fault ended."""
        self._streaks = Counter[str]()
        """The faults of each group, each actor and the servers, since they last gave a rollout."""
        self.version = -1
        """The latest policy version."""
        self.collected_by: dict[int, int] = {}
        """The number of the actor that collected each group's latest rollout."""
        self.events: list[Event] = []
        """The events since the last call of `take_events`."""

    # Weights and credits.

    def publish(self, weights: NamedArrays, changes: Changes | None = None) -> None:
        """Make `weights` the next policy version, and forget versions that no credit can need.

        Callbacks' `changes` belong to the version, so timing never decides who gets them.
        """
        self.version += 1
        oldest = self.ledger.oldest_version
        self._published = {v: kept for v, kept in self._published.items() if v >= oldest}
        self._published[self.version] = weights | self._recording(), changes or Changes()

    def older_weights(self) -> list[NamedArrays]:
        """Return the versions before the latest that the next rounds act with, oldest first."""
        first = self.version - (0 if self.ledger.free else self.ledger.lag)
        return [self._published[version][0] for version in range(max(0, first), self.version)]

    def issue_credits(self, now: float) -> list[Outgoing]:
        """Return the credits that are due. An actor is sent each version's weights only once."""
        messages = []
        for group, actor in self._assigned.items():
            if not actor.peer or group in self._outages.since:
                continue
            while credit := self._next_credit(group, actor):
                oldest = self.ledger.oldest_version
                weights, changes = self._published[credit.version]
                if credit.version in actor.versions:
                    weights = {}
                credit = replace(
                    credit,
                    reset_options=changes.reset_options,
                    agent_settings=changes.agent_settings,
                )
                actor.versions = {v for v in actor.versions if v >= oldest} | {credit.version}
                actor.last_heard = now  # the time that it spent idle is not silence
                actor.collecting.add(group)
                message = credit.to_message(weights, oldest)
                if actor.borrows and not self.ledger.free:  # or its lender may skip a version
                    message = actor.offers.offer(message)
                messages.append(Outgoing(actor.peer, message, compress=actor.compresses))
        return messages

    def _next_credit(self, group: int, actor: ActorState) -> Credit | None:
        if actor.is_far and group in actor.collecting:
            return self.ledger.issue_ahead(group, self.version)
        return self.ledger.issue(group, self.version)

    # Messages from actors.

    def receive(self, request: Request, now: float) -> Outgoing | None:
        """Take in one message, and return the answer if it needs one."""
        actor = self._actor_at(request.peer)
        if actor is None:
            return self._receive_from_unknown_peer(request)
        actor.last_heard = now
        message = request.message
        if message.kind in _ANSWERS_TO_CREDITS:
            return self._receive_answer(actor, request, now)
        if message.kind == "offered" and (weights := actor.offers.answer(message)):
            actor.borrows = False
            return Outgoing(request.peer, weights, compress=actor.compresses)
        if message.kind == "fatal":
            self.events.append(Event(message.field("cause", str), "fatal"))
        elif message.kind == "leave":
            actor.leaving = True
            self._set_actors(self._actors)
        return None

    def _receive_answer(self, actor: ActorState, request: Request, now: float) -> Outgoing | None:
        message = request.message
        group, epoch, index = (message.field(name, int) for name in ("group", "epoch", "index"))
        if not self.ledger.awaits(group, epoch, index):
            return None
        if message.kind == "recovered":
            if group in self._restarting:
                self._retrying.add(group)
            if doubt := message.field("doubt", str):
                self.ledger.mark_inexact(group, f"in group {group}, {doubt}")
            self.ledger.unknown = self.ledger.unknown or message.field("unknown", str)
            return None
        if message.kind == "fault" and actor.is_guest and self._rank_can_reach(message, now):
            self._drop(actor, f"{actor.name} cannot reach an env server that its rank can.")
            return Outgoing(request.peer, Message("rejoin"))
        actor.collecting.discard(group)
        self._retrying.discard(group)
        if message.kind == "rollout":
            self.ledger.deliver(RolloutResult.from_message(message))
            if self.ledger.is_out(group):
                actor.collecting.add(group)
            self._restarting.discard(group)
            self.collected_by[group] = actor.number
            for source in (f"group {group}", actor.name, "servers") if self._streaks else ():
                del self._streaks[source]
        elif message.kind == "mismatch":
            self.ledger.cut(group, message.field("cause", str))
        else:
            self._record_fault(message, now)
        return None

    def _receive_from_unknown_peer(self, request: Request) -> Outgoing | None:
        """Handle an actor that is joining, or one that has been dropped and does not know it."""
        peer, message = request
        for actor in self._actors:
            if actor.token and actor.token == message.fields.get("token"):
                actor.peer = peer
        if message.kind in ("alive", "leave", "offered", *_ANSWERS_TO_CREDITS):
            return Outgoing(peer, Message("rejoin"))
        try:
            if message.kind == "ready":
                guest = ActorState.of_guest(next(self._guest_numbers), peer, message)
                self._set_actors([*self._actors, guest])
                self.events.append(Event(f"{guest.name} has joined.", "news"))
                return None
            hosts = {group: host.number for group, host in self._hosts.items()}
            reply = self._join_handler.answer(message, self._outages.present, hosts)
        except RollcastError as error:
            reply = error_reply(error)
        return Outgoing(peer, reply, message.fields["id"])

    def _rank_can_reach(self, fault: Message, now: float) -> bool:
        """Return whether `fault` calls a server unreachable that still answers this rank."""
        group = fault.field("group", int)
        is_unreachable = fault.field("link", str) == "unreachable"
        return is_unreachable and not self._hosts and self._outages.answers(group, now)

    def _record_fault(self, fault: Message, now: float) -> None:
        group = fault.field("group", int)
        cause = fault.field("cause", str)
        link = fault.field("link", str)
        step = fault.fields.get("step")
        # A link that is lost outside a step says nothing about the environment.
        is_environments = not link or (link == "lost" and step is not None)
        failure = Failure("lost" if link else "raised", step) if is_environments else None
        is_repeat = self._restart(group, failure)
        host = self._hosts.get(group)
        server = link and (host.name if host else self._outages.servers[group])
        event = Event(f"Group {group} failed: {cause}", "fault", server, f"{link} {group}")
        self._add_fault(event, f"group {group}", is_repeat)
        if link == "unreachable" and not host:
            self._outages.since[group] = now
            self._last_outage_cause = cause

    def _add_fault(self, event: Event, source: str, is_repeat: bool = False) -> None:
        if is_repeat:
            self.events.append(event._replace(kind="repeat"))
            return
        self._streaks[source] += not event.is_excused
        self.events.append(event._replace(streak=self._streaks[source]))

    # Supervision.

    def actor_started(self, number: int, token: str, now: float) -> None:
        """Expect an actor that the rank has started. It takes the place of any with its number."""
        by_number = {actor.number: actor for actor in self._actors}
        by_number[number] = ActorState(number, token, last_heard=now, round_trips=self._round_trips)
        self._set_actors(list(by_number.values()))

    def check_actors(
        self, exited: Mapping[int, str], now: float, rendering: Container[int] = ()
    ) -> CheckResult:
        """Drop actors that have exited or gone silent, and ping or release the guests.

        `exited` has the cause for each of the rank's own actors that has ended. `rendering` has
        those of them that ended while rendering for a viewer.
        """
        result = CheckResult([], [])
        for actor in self._actors:
            if cause := self._failure_of(actor, exited, now):
                self._drop(actor, cause, while_rendering=actor.number in rendering)
                if not actor.is_guest:
                    result.to_replace.append(actor.number)
            elif actor.is_guest and actor.peer:
                if actor.leaving and not actor.collecting:
                    result.to_send.append(Outgoing(actor.peer, Message("bye")))
                    self._remove(actor)
                    self.events.append(Event(f"{actor.name} has left.", "news"))
                else:
                    result.to_send.append(Outgoing(actor.peer, Message("ping")))
        return result

    def send_failed(self, peer: bytes) -> None:
        """Drop the guest that a message from `check_actors` did not reach, unless it has left."""
        if guest := self._actor_at(peer):
            self._drop(guest, f"{guest.name} died, or the link to it was cut.")

    def check_servers(self, restarted: Mapping[str, str], now: float) -> None:
        """Take back groups whose server answers again, and end the run if none is left.

        `restarted` has the cause, by address, for each of the rank's own servers that had ended.
        """
        for server, cause in restarted.items():
            self._add_fault(Event(cause, "fault", server, symptom="ended"), "servers")
        for group in self._outages.take_returned():
            self.events.append(Event(f"Group {group} is back.", "news"))
        for group in self._outages.take_given_up(now, is_exact=not self.ledger.free):
            server = self._outages.servers[group]
            self.ledger.run_free(f"the run went on without {server}")
            news = f"Going on without group {group} until {server} answers."
            self.events.append(Event(news, "news"))
        if self._outages.all_lost(now):
            text = f"Nothing is left to collect from. {self._last_outage_cause}"
            if len(set(self._join_handler.job.servers)) > len(set(self._outages.servers.values())):
                text += " One rank had no group on another server: lower environment.group_size."
            self.events.append(Event(text, "fatal"))

    def _failure_of(self, actor: ActorState, exited: Mapping[int, str], now: float) -> str | None:
        if not actor.is_guest and actor.number in exited:
            return exited[actor.number]
        # With inline environments an actor may step each of its groups between heartbeats.
        steps = max(1, len(actor.collecting))
        timeout_s = self._join_handler.job.step_timeout_s * steps + START_UP_S
        silence_s = now - actor.last_heard
        if (actor.collecting or not actor.peer) and silence_s > timeout_s:
            return f"{actor.name} was silent for {silence_s:.0f} s."
        return None

    def _drop(self, actor: ActorState, cause: str, while_rendering: bool = False) -> None:
        """Count a lost actor as a fault, and restart the groups whose state went with it.

        A served group that was between rollouts loses nothing. An inline group lived in the actor,
        and a guest that is collecting from it will report the loss itself.
        """
        hosted = {group for group, host in self._hosts.items() if host is actor}
        suspects = set() if while_rendering else hosted & actor.collecting & self._retrying
        is_repeat = bool(suspects)
        for group in actor.collecting | hosted.difference(self.awaited_groups):
            self._restart(group, Failure("died", None) if group in suspects else None)
        server = actor.name if hosted else actor.beside
        # Each rank's resident is lost with its server, and that is one incident.
        symptom = f"resident {min(self.ledger.groups)}" if actor.beside else "ended"
        if while_rendering:
            cause += " It was rendering for a viewer, which will be shown observations instead."
        self._add_fault(
            Event(cause, "fault", server, symptom, while_rendering), actor.name, is_repeat
        )
        if actor.is_guest:
            self._remove(actor)
        else:
            actor.peer = None  # it gets no credit, and its groups wait for its replacement

    def _restart(self, group: int, failure: Failure | None) -> bool:
        """Have a group's rollout collected again. Return whether the failure is a repeat."""
        self._restarting.add(group)
        self._retrying.discard(group)
        return self.ledger.fault(group, failure)

    def _remove(self, actor: ActorState) -> None:
        self._set_actors([other for other in self._actors if other is not actor])

    def _set_actors(self, actors: list[ActorState]) -> None:
        self._actors = actors
        self._assigned = assign_groups(self.ledger.groups, actors, self._outages.servers)
        if not self._outages.servers:
            own = [actor for actor in actors if not actor.is_guest]
            self._hosts = assign_groups(self.ledger.groups, own, {})
            taken = {group: actor for group, actor in self._assigned.items() if actor.is_guest}
            self._assigned = self._hosts | taken

    def _actor_at(self, peer: bytes) -> ActorState | None:
        return next((actor for actor in self._actors if actor.peer == peer), None)

    # Reports, and the end of the run.

    def take_events(self) -> list[Event]:
        events = self.events
        self.events = []
        return events

    def actor_status(self) -> list[dict[str, Any]]:
        """Return each actor's name, state and number of groups, for `live.json`."""
        assigned = list(self._assigned.values())
        return [
            {"name": actor.name, "state": actor.state, "groups": assigned.count(actor)}
            for actor in self._actors
        ]

    @property
    def awaited_groups(self) -> list[int]:
        """The groups whose rollouts are being collected."""
        return sorted(group for actor in self._actors for group in actor.collecting)

    @property
    def is_recovering(self) -> bool:
        """Whether a group or an actor has yet to come back from a fault."""
        return bool(self._restarting) or not all(actor.peer for actor in self._actors)

    @property
    def has_guests(self) -> bool:
        return any(actor.is_guest for actor in self._actors)

    def goodbyes(self) -> list[Outgoing]:
        """Return the messages that tell every actor that the run has ended."""
        return [Outgoing(actor.peer, Message("bye")) for actor in self._actors if actor.peer]
