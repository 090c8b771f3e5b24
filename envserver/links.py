"""One interface to a group of environments, whether on a server or in this process."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rollcast.envserver.client import ask_server, endpoint_of
from rollcast.envserver.making import make_group
from rollcast.envserver.recipe import Recipe
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, numbered
from rollcast.proto.connection import Connection, NoReplyError, Waiting
from rollcast.proto.description import Description
from rollcast.proto.sights import sights_from_message
from rollcast.proto.spaces import Leaves
from rollcast.proto.steps import Step, read_leaves, step_from_message
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import set_watchdog

_WATCHDOG_HEAD_START_S = 1.0
"""Lets a hung worker end itself before its client gives up and opens the group again."""


class Link(Protocol):
    """One group in one epoch. `seq` is 0 for the reset and rises by one a step."""

    def reset(self, seeds: Sequence[int]) -> Waiting[Leaves]: ...

    def step(self, action: Leaves, seq: int) -> Waiting[Step]: ...

    def film(self) -> Waiting[list[np.ndarray]]:
        """Return pictures of the first environment: one, or all since the last call if it can."""

    def close(self) -> None: ...


class InlineLink:
    def __init__(self, recipe: Recipe, size: int, step_timeout_s: float = 0.0) -> None:
        """A timeout ends the whole process, so only a supervised one should give it."""
        self._group = make_group(recipe, size)
        self._timeout_s = step_timeout_s

    def reset(self, seeds: Sequence[int]) -> Waiting[Leaves]:
        yield None
        set_watchdog(self._timeout_s)
        try:
            return self._group.reset(seeds)
        finally:
            set_watchdog(0)

    def step(self, action: Leaves, seq: int) -> Waiting[Step]:
        yield None
        set_watchdog(self._timeout_s)
        try:
            return self._group.step(action)
        finally:
            set_watchdog(0)

    def film(self) -> Waiting[list[np.ndarray]]:
        yield None
        return self._group.look([0], every_frame=True)[0].frames

    def close(self) -> None:
        self._group.close()


@dataclass
class ServedLink:
    server: Address
    description: Description
    run: str
    group: int
    epoch: int
    size: int
    connect_timeout_s: float
    step_timeout_s: float
    _worker: Connection | None = None

    def reset(self, seeds: Sequence[int]) -> Waiting[Leaves]:
        reply = yield from self._ask(Message("reset", {"seeds": seeds}), 0)
        return read_leaves(reply, "observation", self.description.observation_leaves, self.size)

    def step(self, action: Leaves, seq: int) -> Waiting[Step]:
        reply = yield from self._ask(Message("step", {}, numbered("action", action)), seq)
        return step_from_message(reply, self.description.observation_leaves, self.size)

    def film(self) -> Waiting[list[np.ndarray]]:
        from rollcast.envserver.pictures import from_jpeg  # it loads OpenCV

        reply = yield from self._ask(Message("look", {"envs": [0], "side": 1024}), 0)
        return [from_jpeg(sight.frames[0]) for sight in sights_from_message(reply)]

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def _ask(self, message: Message, seq: int) -> Waiting[Message]:
        if self._worker is None:
            self._worker = Connection((yield from self._open()))
        fields = {
            "run": self.run,
            "group": self.group,
            "epoch": self.epoch,
            "seq": seq,
            "timeout_s": self.step_timeout_s,
            **message.fields,
        }
        request, asked = Message(message.kind, fields, message.arrays), time.monotonic()
        try:
            return (
                yield from self._worker.ask(request, self.step_timeout_s + _WATCHDOG_HEAD_START_S)
            )
        except NoReplyError:
            if time.monotonic() - asked >= self.step_timeout_s:
                raise NoReplyError(
                    f"A {message.kind} took over {self.step_timeout_s:g} s. If the environment is "
                    "only slow, raise environment.step_timeout_s."
                ) from None
            raise NoReplyError(
                "The env server's worker died, or the link to it was cut. The server's output "
                "says which."
            ) from None

    def _open(self) -> Waiting[Address]:
        seat = {"run": self.run, "group": self.group, "epoch": self.epoch, "size": self.size}
        with closing(Connection(self.server)) as server:
            welcome = yield from ask_server(server, Message("hello"), self.connect_timeout_s)
            served = Description.from_data(welcome.field("description", dict))
            if served.interface != self.description.interface:
                raise RollcastError(
                    f"{self.server} now serves {served}, not {self.description}. Start it again "
                    "with the run's environment."
                )
            reply = yield from ask_server(server, Message("open", seat), self.connect_timeout_s)
        return endpoint_of(self.server, reply)
