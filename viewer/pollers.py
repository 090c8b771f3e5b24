"""Polls env servers for their groups, and workers for pictures of a group's environments.

Each poller is a generator that yields while it waits. It sends a request only after the last one
was answered, so no queue can grow at either end.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rollcast.envserver.client.servers import endpoint_of
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, ProtocolError
from rollcast.proto.connection import Connection, NoReplyError, Waiting
from rollcast.proto.keys import BadKeyError
from rollcast.proto.previews import Preview, previews_from_message
from rollcast.proto.sockets import RefusalError
from rollcast.runtime.errors import RollcastError

_REPLY_TIMEOUT_S = 3.0
_POLL_EVERY_S = 0.5
_RETRY_BAD_KEY_S = 3.0
_RENDER_TIMEOUT_S = 60.0
_MIN_OVERDUE_S = 4.0
_OVERDUE_FACTOR = 3
"""The multiple of the longest recent wait after which a picture is overdue."""
_MAX_RENDER_SHARE = 0.05
"""The largest share of a worker's time that pictures may take. Costly ones come less often."""


class ServedGroup(NamedTuple):
    """A group of environments that is open on a server, and the worker that steps it."""

    group: int
    size: int
    endpoint: Address


@dataclass
class ServerPoller:
    """Tracks one env server's state and open groups, and reconnects whenever it is lost."""

    address: Address
    patient: bool = False
    """Whether to wait while the connection lasts, since an actor answers only between steps."""
    name: str = ""
    """The environment's name. It is empty until the server has answered once."""
    state: Literal["connecting", "idle", "serving", "gone", "refused"] = "connecting"
    problem: RollcastError | None = None
    groups: list[ServedGroup] = field(default_factory=list)

    def run(self) -> Waiting[None]:
        while True:
            try:
                with closing(Connection(self.address)) as server:
                    while True:
                        reply = yield from server.ask(
                            Message("watch"), _REPLY_TIMEOUT_S, patient=self.patient
                        )
                        self._update(reply)
                        yield from _sleep_until(time.monotonic() + _POLL_EVERY_S)
            except RollcastError as error:
                self.state = "gone" if isinstance(error, NoReplyError) else "refused"
                self.problem = error
                self.groups = []
            delay_s = _RETRY_BAD_KEY_S if isinstance(self.problem, BadKeyError) else _POLL_EVERY_S
            yield from _sleep_until(time.monotonic() + delay_s)

    def _update(self, reply: Message) -> None:
        groups = reply.field("groups", list)
        if not all(type(group) is dict for group in groups):
            raise ProtocolError("`groups` must be a list of maps.")
        self.groups = [self._parse_group(Message("group", group)) for group in groups]
        self.name = reply.field("name", str)
        self.problem = None
        self.state = "serving" if self.groups else "idle"

    def _parse_group(self, entry: Message) -> ServedGroup:
        return ServedGroup(
            entry.field("group", int), entry.field("size", int), endpoint_of(self.address, entry)
        )


class PreviewRequest(NamedTuple):
    """The pictures that are wanted from one group at the moment."""

    envs: Sequence[int]
    """The environments' indices in the group. If there are none, the worker is not asked."""
    max_side: int
    """The longest side of a picture, in pixels."""
    groups_on_worker: int
    """How many of this worker's groups are being watched. They share its time for rendering."""


@dataclass
class PreviewPoller:
    """Fetches pictures of one group's environments, for as long as any are wanted."""

    group: ServedGroup
    fps: float
    current_request: Callable[[], PreviewRequest]
    on_preview: Callable[[int, Preview], None]
    """Called with an environment's index in the group, and its new picture."""
    _unanswered_since: float | None = None
    """When the worker was first asked for the pictures that it has yet to send."""
    _recent_waits_s: deque[float] = field(default_factory=lambda: deque(maxlen=10))

    @property
    def has_had_pictures(self) -> bool:
        return bool(self._recent_waits_s)

    def overdue_s(self, now: float) -> float | None:
        """Return how long the worker has owed pictures, if that is unusually long."""
        waited_s = now - (self._unanswered_since or now)
        usual_s = max(self._recent_waits_s, default=0.0)
        return waited_s if waited_s > max(_MIN_OVERDUE_S, _OVERDUE_FACTOR * usual_s) else None

    def run(self) -> Waiting[None]:
        while True:
            try:
                with closing(Connection(self.group.endpoint)) as worker:
                    yield from self._poll(worker)
            except RollcastError as error:  # if the fault lasts, the server's poller reports it
                if isinstance(error, RefusalError):  # an answer too, as before a first reset
                    self._unanswered_since = None
                yield from _sleep_until(time.monotonic() + _POLL_EVERY_S)

    def _poll(self, worker: Connection) -> Waiting[None]:
        last_request = None
        last_seen: object = None  # the worker sends no pictures until the group is past this step
        last_cost_s = 0.0
        render_s = 0.0
        due = time.monotonic()
        while True:
            request = self.current_request()
            if request.envs:
                self._unanswered_since = self._unanswered_since or time.monotonic()
                seen = last_seen if request == last_request else None
                reply = yield from self._fetch(worker, request, seen)
                self._recent_waits_s.append(time.monotonic() - self._unanswered_since)
                last_request = request
                last_seen = reply.fields.get("at")
                # Take the lesser of two costs, since a first picture also loads the renderer.
                cost_s = _seconds_spent(reply)
                render_s = min(last_cost_s, cost_s)
                last_cost_s = cost_s
            self._unanswered_since = None
            min_interval_s = render_s * request.groups_on_worker / _MAX_RENDER_SHARE
            due = max(due + max(1 / self.fps, min_interval_s), time.monotonic())
            yield from _sleep_until(due)

    def _fetch(self, worker: Connection, request: PreviewRequest, seen: object) -> Waiting[Message]:
        fields = {
            "group": self.group.group,
            "envs": request.envs,
            "side": request.max_side,
            "seen": seen,
            "timeout_s": _RENDER_TIMEOUT_S,
        }
        reply = yield from worker.ask(Message("look", fields), _REPLY_TIMEOUT_S, patient=True)
        for env, preview in zip(request.envs, previews_from_message(reply), strict=False):
            self.on_preview(env, preview)
        return reply


def _seconds_spent(reply: Message) -> float:
    seconds = reply.fields.get("seconds")
    return seconds if isinstance(seconds, float) and seconds > 0 else 0.0


def _sleep_until(deadline: float) -> Waiting[None]:
    while time.monotonic() < deadline:
        yield None
