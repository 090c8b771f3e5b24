"""A link to a group of environments on an env server.

With its first step it offers the worker a shared-memory channel, which later steps go through. Any
step that the channel does not answer is asked for again over ZeroMQ, which is safe since a worker
never carries out one `seq` twice.
"""

import math
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollcast.envserver.client.servers import ServerHolds, ask_server, endpoint_of
from rollcast.envserver.config import EnvironmentConfig
from rollcast.envserver.recovery.snapshots import Restoring, Snapshot, with_snapshot
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, numbered, unprefixed
from rollcast.proto.connection import TICK_S, Connection, NoReplyError, Waiting
from rollcast.proto.description import Description
from rollcast.proto.plain import to_plain
from rollcast.proto.previews import MAX_PREVIEWS, MAX_SIDE, previews_from_message
from rollcast.proto.shared.channel import (
    ChannelClosedError,
    ClientChannel,
    DeclinedError,
    GroupShape,
    Offer,
)
from rollcast.proto.sockets import RefusalError
from rollcast.proto.spaces import Leaves
from rollcast.proto.step_options import DEFAULT_STEP_OPTIONS, StepOptions
from rollcast.proto.steps import Step, read_infos, read_leaves, step_from_message
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.stopwatch import Stopwatch

_WATCHDOG_HEAD_START_S = 1.0
"""How much longer a client waits than a worker's watchdog, so that a hung worker exits first."""


@dataclass
class ServedLink:
    """A link to a group on an env server. The first request opens the group on a worker."""

    server: Address
    description: Description
    run: str
    group: int
    epoch: int
    size: int
    connect_timeout_s: float
    step_timeout_s: float
    step_options: StepOptions = DEFAULT_STEP_OPTIONS
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    is_narrow: bool = False
    """Whether the network is slow enough to be worth compression, if the server offers it."""
    infos: list[dict] = field(default_factory=list)
    """Each environment's `info` from the latest reset, if `step_options.infos` is set."""
    _worker: Connection | None = None
    _channel: ClientChannel | None = None
    _may_share: bool = True
    """Whether to offer the worker shared memory. False once it has declined."""
    _server_saves: bool = False
    _server_compresses: bool = False
    _trace_name: str = ""
    _reset_options: Any = None
    """The options for every reset, as plain data."""
    _known_seq: int | None = None
    """The next `seq`, if the worker is known to have `_reset_options`."""

    def __post_init__(self) -> None:
        self.description = self.description.with_max_set_size(self.step_options.max_set_size)

    def set_reset_options(self, options: dict | None) -> None:
        """Remember the options for every later reset. They travel with the next request."""
        plain = to_plain(None if options is None else dict(options))
        if plain != self._reset_options:
            self._reset_options = plain
            self._known_seq = None

    def reset(
        self, seeds: Sequence[int | None], options: dict | None = None, seq: int = 0
    ) -> Waiting[Leaves]:
        fields = {"seeds": seeds, **self.step_options.to_fields()}
        if options is not None:
            fields["options"] = to_plain(options)
        reply = yield from self._advance(Message("reset", fields), seq)
        if self.step_options.next_step and not reply.fields.get("next_step"):
            raise RollcastError(
                f"{self.server} resets only within a step. Ask for AutoresetMode.SAME_STEP."
            )
        self.infos = read_infos(reply, "infos", self.size)
        leaves = self.description.observation_leaves
        return read_leaves(reply, "observation", leaves, self.size, self.description.sets)

    def step(self, action: Leaves, seq: int) -> Waiting[Step]:
        sent_at = time.monotonic()
        channel = self._channel
        if channel and self._worker and seq == self._known_seq:
            try:
                channel.send_action(action, seq, self.step_timeout_s)
                yield channel.fileno
                while (reply := channel.receive_step(seq)) is None:
                    self._check_worker(self._worker, sent_at)
                    yield channel.fileno
            except DeclinedError:
                pass
            except ChannelClosedError:
                self._close_channel()
            except BaseException:  # a late reply must not be taken for the next step's
                self._close_channel()
                raise
            else:
                step, seconds, began = reply
                self._known_seq = seq + 1
                self._count_time(seconds, began)
                return step
        return (yield from self._step_by_message(action, seq, sent_at))

    def save(self, seq: int) -> Waiting[Snapshot | None]:
        yield from self._connect()
        if not self._server_saves:
            return None
        return Snapshot.from_message((yield from self._advance(Message("save"), seq)))

    def restore(self, snapshot: bytes | None, seq: int) -> Waiting[Restoring]:
        if not self._server_saves:
            return Restoring(mismatch=f"the env server at {self.server} takes no snapshots")
        reply = yield from self._advance(with_snapshot("restore", snapshot), seq)
        return Restoring.from_message(reply)

    def render_frames(self) -> Waiting[list[np.ndarray]]:
        from rollcast.envserver.local.pictures import from_jpeg  # it loads OpenCV

        reply = yield from self._ask(Message("look", {"envs": [0], "side": 1024}), 0)
        return [from_jpeg(preview.frames[0]) for preview in previews_from_message(reply)]

    def pictures(self) -> Waiting[list[np.ndarray]]:
        """Return each environment's [H, W, 3] bytes, with nothing lost to compression."""
        pictures: list[np.ndarray] = []
        for first in range(0, self.size, MAX_PREVIEWS):
            envs = list(range(first, min(first + MAX_PREVIEWS, self.size)))
            reply = yield from self._ask(
                Message("look", {"envs": envs, "side": MAX_SIDE, "exact": True}), 0
            )
            pictures += unprefixed("picture", reply.arrays).values()
        return [np.dstack([x] * 3) if x.ndim == 2 else x.copy() for x in pictures]

    def start_new_epoch(self) -> None:
        """Disconnect, so that the next reset opens the group with new environments."""
        self.close()
        self.epoch += 1
        self._worker = None
        self._known_seq = None
        self._may_share = True

    def close(self) -> None:
        self._close_channel()
        if self._worker:
            self._worker.close()

    def _step_by_message(self, action: Leaves, seq: int, sent_at: float) -> Waiting[Step]:
        """Step over ZeroMQ, and offer a channel if there is none."""
        request = Message("step", {}, numbered("action", action))
        if self._channel or not self._may_share:
            reply = yield from self._advance(request, seq, sent_at)
        else:
            with closing(Offer()) as offer:
                request = request._replace(fields=offer.fields)
                reply = yield from self._advance(request, seq, sent_at)
                if offer.fields and reply.fields.get("shared"):
                    shape = GroupShape(self.description, self.size, self.step_options)
                    self._channel = offer.accept(shape)
            self._may_share = self._channel is not None
        leaves = self.description.observation_leaves
        next_step = self.step_options.next_step
        return step_from_message(reply, leaves, self.size, next_step, self.description.sets)

    def _check_worker(self, worker: Connection, sent_at: float) -> None:
        """Raise NoReplyError if a step through the channel is overdue, or the worker has gone."""
        if (waited_s := time.monotonic() - sent_at) < TICK_S:
            return
        try:
            worker.check()
        except NoReplyError:
            raise self._no_reply("step", sent_at) from None
        if waited_s > self.step_timeout_s + _WATCHDOG_HEAD_START_S:
            raise self._no_reply("step", sent_at)

    def _close_channel(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None

    def _advance(self, message: Message, seq: int, sent_at: float = 0.0) -> Waiting[Message]:
        """Request a reset or a step, and send the reset options unless the worker has them."""
        is_known = seq == self._known_seq  # a gap means that another actor has had the group
        if not is_known:
            fields = {**message.fields, "reset_options": self._reset_options}
            message = message._replace(fields=fields)
        reply = yield from self._ask(message, seq, sent_at)
        if not is_known and self._reset_options and not reply.fields.get("reset_options"):
            raise RollcastError(
                f"The env server at {self.server} does not take reset options. Upgrade it, or do "
                "not call set_reset_options."
            )
        self._known_seq = seq + 1
        return reply

    def _ask(self, message: Message, seq: int, sent_at: float = 0.0) -> Waiting[Message]:
        """Send the worker a request and return its reply. The time-out runs from `sent_at`."""
        if self._worker is None:
            sent_at = 0.0  # opening has a time-out of its own
        worker = yield from self._connect()
        fields = {
            "run": self.run,
            "group": self.group,
            "epoch": self.epoch,
            "seq": seq,
            "timeout_s": self.step_timeout_s,
            **message.fields,
        }
        if self.stopwatch.tracing:
            fields["traced"] = True
        request = Message(message.kind, fields, message.arrays)
        sent_at = sent_at or time.monotonic()
        left_s = sent_at + self.step_timeout_s - time.monotonic()
        try:
            reply = yield from worker.ask(request, max(0, left_s) + _WATCHDOG_HEAD_START_S)
        except NoReplyError:
            raise self._no_reply(message.kind, sent_at) from None
        except RefusalError as refusal:
            # A group that was idle while its worker was replaced is answered by the new one.
            if refusal.code == "not_open" and message.kind != "look":
                raise NoReplyError(
                    "The env server no longer has this group: its worker died, or the hold on it "
                    "lapsed. The server's output says which."
                ) from None
            raise
        self.stopwatch.count_bytes(worker.take_bytes())
        self._count_time(reply.fields.get("seconds"), reply.fields.get("began"))
        return reply

    def _count_time(self, seconds: Any, began: Any) -> None:
        if type(seconds) is float and 0 <= seconds < math.inf:
            self.stopwatch.add("served", seconds, self._trace_name, began)

    def _no_reply(self, kind: str, sent_at: float) -> NoReplyError:
        if time.monotonic() - sent_at >= self.step_timeout_s:
            return NoReplyError(
                f"A {kind} took over {self.step_timeout_s:g} s. If the environment is only slow, "
                "raise environment.step_timeout_s."
            )
        return NoReplyError(
            "The env server's worker died, or the link to it was cut. The server's output says "
            "which."
        )

    def _connect(self) -> Waiting[Connection]:
        if self._worker is None:
            self._worker = Connection((yield from self._open()))
            self._worker.compresses = self.is_narrow and self._server_compresses
            self._trace_name = f"Worker at {self._worker.address}"
        return self._worker

    def _open(self) -> Waiting[Address]:
        """Open the group on the server, and return the address of its worker."""
        fields = {"run": self.run, "group": self.group, "epoch": self.epoch, "size": self.size}
        with closing(Connection(self.server)) as server:
            welcome = yield from ask_server(server, Message("hello"), self.connect_timeout_s)
            self._server_saves = welcome.fields.get("saves") is True
            self._server_compresses = welcome.fields.get("compresses") is True
            served = Description.from_data(welcome.field("description", dict))
            if served.interface != self.description.interface:
                raise RollcastError(
                    f"{self.server} now serves {served}, not {self.description}. Start it again "
                    "with the run's environment."
                )
            reply = yield from ask_server(server, Message("open", fields), self.connect_timeout_s)
        return endpoint_of(self.server, reply)


def hold_for_one_group(
    server: Address, description: Description, environment: EnvironmentConfig, stack: ExitStack
) -> Callable[..., ServedLink]:
    """Reserve an env server for use outside a run, until `stack` closes.

    Return a function that makes a link to one group on it. That function takes the group's size
    and, optionally, its step options and a stopwatch.
    """
    run = secrets.token_hex(8)
    patience_s = environment.patience_s
    stack.enter_context(closing(ServerHolds([server], run, patience_s)))

    def make_link(
        size: int,
        step_options: StepOptions = DEFAULT_STEP_OPTIONS,
        stopwatch: Stopwatch | None = None,
    ) -> ServedLink:
        return ServedLink(
            server,
            description,
            run,
            group=0,
            epoch=0,
            size=size,
            connect_timeout_s=patience_s,
            step_timeout_s=environment.step_timeout_s,
            step_options=step_options,
            stopwatch=stopwatch or Stopwatch(),
        )

    return make_link
