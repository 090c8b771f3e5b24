"""Asks servers for their groups, and groups for their pictures.

Each asks again only once it has been answered, so no queue can grow at either end.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from rollcast.envserver.client.servers import endpoint_of
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, ProtocolError
from rollcast.proto.connection import Connection, NoReplyError, Waiting
from rollcast.proto.keys import BadKeyError
from rollcast.proto.previews import Preview, previews_from_message
from rollcast.runtime.errors import RollcastError

_ANSWER_S = 3.0
_WATCH_EVERY_S = 0.5
_HUNG_RENDER_S = 60.0
_WORKERS_SHARE = 0.05
"""The most of a worker's time that pictures may take. Costly ones come less often."""


class ServedGroup(NamedTuple):
    group: int
    size: int
    endpoint: Address


def pause_until(moment: float) -> Waiting[None]:
    while time.monotonic() < moment:
        yield None


@dataclass
class Lookout:
    """Follows one server, through its going and coming back."""

    address: Address
    name: str = ""
    state: str = "connecting"
    """Then idle, serving, gone or refused."""
    problem: RollcastError | None = None
    seats: list[ServedGroup] = field(default_factory=list)

    def run(self) -> Waiting[None]:
        while True:
            try:
                with closing(Connection(self.address)) as server:
                    while True:
                        self._note((yield from server.ask(Message("watch"), _ANSWER_S)))
                        yield from pause_until(time.monotonic() + _WATCH_EVERY_S)
            except RollcastError as error:
                self.state = "gone" if isinstance(error, NoReplyError) else "refused"
                self.problem = error
                self.seats = []
            wrong_key = isinstance(self.problem, BadKeyError)
            yield from pause_until(time.monotonic() + (_ANSWER_S if wrong_key else _WATCH_EVERY_S))

    def _note(self, reply: Message) -> None:
        groups = reply.field("groups", list)
        if not all(type(group) is dict for group in groups):
            raise ProtocolError("`groups` must be a list of maps.")
        self.seats = [
            ServedGroup(
                seat.field("group", int), seat.field("size", int), endpoint_of(self.address, seat)
            )
            for seat in (Message("group", group) for group in groups)
        ]
        self.name = reply.field("name", str)
        self.problem = None
        self.state = "serving" if self.seats else "idle"


class Order(NamedTuple):
    envs: Sequence[int]
    side: int
    sharers: int
    """How many groups of the same worker are being watched."""


def film(
    seat: ServedGroup, fps: float, order: Callable[[], Order], show: Callable[[int, Preview], None]
) -> Waiting[None]:
    """Keep `show` up to date with the environments that `order` wants, while it wants any."""
    while True:
        try:
            with closing(Connection(seat.endpoint)) as worker:
                yield from _keep_looking(worker, seat.group, fps, order, show)
        except RollcastError:  # the lookout says why, if it lasts
            yield from pause_until(time.monotonic() + _WATCH_EVERY_S)


def _keep_looking(
    worker: Connection,
    group: int,
    fps: float,
    order: Callable[[], Order],
    show: Callable[[int, Preview], None],
) -> Waiting[None]:
    last = None
    seen = None
    due = time.monotonic()
    costs = [0.0]
    while True:
        if (wanted := order()).envs:
            fields = {"group": group, "envs": wanted.envs, "side": wanted.side}
            fields |= {"seen": seen if wanted == last else None, "timeout_s": _HUNG_RENDER_S}
            reply = yield from worker.ask(Message("look", fields), _ANSWER_S, patient=True)
            for env, preview in zip(wanted.envs, previews_from_message(reply), strict=False):
                show(env, preview)
            last = wanted
            seen = reply.fields.get("at")
            # The lesser of two, since a first picture pays for loading the renderer.
            cost = reply.fields.get("seconds")
            costs = [costs[-1], cost if isinstance(cost, float) and cost > 0 else 0.0]
        rest_s = min(costs) * wanted.sharers / _WORKERS_SHARE
        due = max(due + max(1 / fps, rest_s), time.monotonic())
        yield from pause_until(due)
