"""A link to a group of environments on an env server."""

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
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, numbered, unprefixed
from rollcast.proto.connection import Connection, NoReplyError, Waiting
from rollcast.proto.description import Description
from rollcast.proto.plain import to_plain
from rollcast.proto.previews import MAX_PREVIEWS, MAX_SIDE, previews_from_message
from rollcast.proto.sockets import RefusalError
from rollcast.proto.spaces import Leaves
from rollcast.proto.step_options import DEFAULT_STEP_OPTIONS, StepOptions
from rollcast.proto.steps import Step, read_infos, read_leaves, step_from_message
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.stopwatch import Stopwatch

_WATCHDOG_HEAD_START_S = 1.0
"""Lets a hung worker end itself before its client gives up and opens the group again."""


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
    infos: list[dict] = field(default_factory=list)
    """Each environment's `info` from the latest reset, if `step_options.infos` is set."""
    _worker: Connection | None = None
    _trace_name: str = ""
    _reset_options: Any = None
    """As plain data."""
    _known_seq: int | None = None
    """The next `seq`, if the worker is known to have `_reset_options`."""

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
        return read_leaves(reply, "observation", self.description.observation_leaves, self.size)

    def step(self, action: Leaves, seq: int) -> Waiting[Step]:
        reply = yield from self._advance(Message("step", {}, numbered("action", action)), seq)
        leaves = self.description.observation_leaves
        return step_from_message(reply, leaves, self.size, self.step_options.next_step)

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

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def _advance(self, message: Message, seq: int) -> Waiting[Message]:
        """Ask for a reset or a step, with the reset options if the worker may have others."""
        is_known = seq == self._known_seq  # a gap means that another actor has had the group
        if not is_known:
            fields = {**message.fields, "reset_options": self._reset_options}
            message = message._replace(fields=fields)
        reply = yield from self._ask(message, seq)
        if not is_known and self._reset_options and not reply.fields.get("reset_options"):
            raise RollcastError(
                f"The env server at {self.server} does not take reset options. Upgrade it, or do "
                "not call set_reset_options."
            )
        self._known_seq = seq + 1
        return reply

    def _ask(self, message: Message, seq: int) -> Waiting[Message]:
        if self._worker is None:
            endpoint = yield from self._open()
            self._worker = Connection(endpoint)
            self._trace_name = f"Worker at {self._worker.address}"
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
        sent_at = time.monotonic()
        try:
            reply = yield from self._worker.ask(
                request, self.step_timeout_s + _WATCHDOG_HEAD_START_S
            )
        except NoReplyError:
            if time.monotonic() - sent_at >= self.step_timeout_s:
                raise NoReplyError(
                    f"A {message.kind} took over {self.step_timeout_s:g} s. If the environment is "
                    "only slow, raise environment.step_timeout_s."
                ) from None
            raise NoReplyError(
                "The env server's worker died, or the link to it was cut. The server's output "
                "says which."
            ) from None
        except RefusalError as refusal:
            # A group that was idle while its worker was replaced is answered by the new one.
            if refusal.code == "not_open" and message.kind != "look":
                raise NoReplyError(
                    "The env server no longer has this group: its worker died, or the hold on it "
                    "lapsed. The server's output says which."
                ) from None
            raise
        seconds = reply.fields.get("seconds")
        if type(seconds) is float and 0 <= seconds < math.inf:
            self.stopwatch.add("served", seconds, self._trace_name, reply.fields.get("began"))
        return reply

    def _open(self) -> Waiting[Address]:
        """Open the group on the server, and return the address of its worker."""
        fields = {"run": self.run, "group": self.group, "epoch": self.epoch, "size": self.size}
        with closing(Connection(self.server)) as server:
            welcome = yield from ask_server(server, Message("hello"), self.connect_timeout_s)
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
    """Hold a server outside any run, until `stack` closes.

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
