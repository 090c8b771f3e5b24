"""Serves an actor's inline environments to viewers and guests, as an env server would."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rollcast.actors.rollout_worker import RolloutWorker
from rollcast.envserver.client.inline_link import InlineLink
from rollcast.envserver.local.looking import answer_look
from rollcast.envserver.recovery.snapshots import answer_recovery
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, ProtocolError, numbered
from rollcast.proto.connection import wait_for
from rollcast.proto.plain import from_plain
from rollcast.proto.previews import Preview
from rollcast.proto.sets import without_padding
from rollcast.proto.sockets import Listener, RefusalError, error_reply
from rollcast.proto.steps import read_leaves, step_to_message
from rollcast.runtime.errors import explain
from rollcast.runtime.lifeline import set_watchdog

_RENDER_TIMEOUT_S = 20.0
"""The limit on a render. It is below a rank's limit on silence, so a hang is blamed on it."""


class InlineEndpoint:
    """Answers viewers, and steps groups for the run's guests, between the actor's own steps.

    The file `marker` exists only during a render, so the rank can tell if one ended this process.
    It is None if the recipe has rendering turned off.
    """

    def __init__(
        self, binds: Sequence[Address], name: str, worker: RolloutWorker, marker: Path | None
    ) -> None:
        self._listener = Listener(*binds)
        self.socket = self._listener.socket
        self._name = name
        self._worker = worker
        self._marker = marker

    def answer(self) -> None:
        """Answer one request, if there is one. Any error goes to its sender, and nowhere else."""
        if request := self._listener.receive():
            try:
                reply = self._reply_to(request.message)
            except Exception as error:
                reply = error_reply(error)
            self._listener.reply(request, reply)

    def close(self) -> None:
        self._listener.close()

    def _reply_to(self, request: Message) -> Message:
        if request.kind == "hello":
            return Message("welcome", {"description": self._worker.job.description, "saves": True})
        if request.kind in ("open", "reset", "step", "save", "restore"):
            return self._reply_to_guest(request)
        links = self._worker.inline_links()
        if request.kind == "watch":
            groups = [{"group": group, "size": link.size} for group, (_, link) in links.items()]
            return Message("watching", {"name": self._name, "groups": groups})
        if request.kind != "look":
            raise ProtocolError(f"An actor does not take {request.kind!r:.40}.")
        if (group := request.field("group", int)) not in links:
            raise RefusalError("not_open", f"Group {group} has not been reset yet.")
        epoch, link = links[group]
        started = time.perf_counter()
        reply = answer_look(request, partial(self._look, link), link.size, [epoch, link.seq])
        return reply._replace(fields={**reply.fields, "seconds": time.perf_counter() - started})

    def _reply_to_guest(self, request: Message) -> Message:
        worker = self._worker
        if request.field("run", str) != worker.job.run:
            raise RefusalError("busy", "An actor steps its environments only for its own run.")
        group = request.field("group", int)
        epoch = request.field("epoch", int)
        if epoch < worker.epoch_of(group):
            raise RefusalError("old_epoch", f"Group {group} has moved on from epoch {epoch}.")
        link: Any = worker.link(group, epoch)
        if request.kind == "open":
            return Message("opened")
        seq = request.field("seq", int)
        if seq != link.seq + 1:  # this actor has replaced the one that had the group
            raise RefusalError("not_open", f"Group {group} is not at seq {seq}.")
        try:
            return _advance(link, request)
        except Exception:
            worker.close_link(group)
            raise

    def _look(self, link: InlineLink, envs: Sequence[int]) -> list[Preview]:
        if not self._marker:
            return link.look(envs)
        self._marker.touch()
        set_watchdog(_RENDER_TIMEOUT_S)
        try:
            previews = link.look(envs)
        except Exception as error:  # an isolated environment has died, and its group with it
            raise SystemExit(explain(error)) from error
        set_watchdog(0)
        self._marker.unlink()
        return previews


def _advance(link: InlineLink, request: Message) -> Message:
    """Carry out a guest's request, with any reset options that it brings."""
    if "reset_options" in request.fields:
        link.set_reset_options(from_plain(request.fields["reset_options"]))
    if request.kind == "reset":
        observation = wait_for(link.reset(request.field("seeds", list)))
        reply = Message(
            "started", {}, numbered("observation", without_padding(link.sets, observation))
        )
    elif request.kind != "step":
        link.seq += 1
        with link.watched():
            reply = answer_recovery(request, link.group)
    else:
        action = read_leaves(request, "action", link.group.action_leaves, link.size)
        reply = step_to_message(wait_for(link.step(action, link.seq + 1)), link.sets)
    return reply._replace(fields={**reply.fields, "reset_options": True})
