"""Where a viewer finds an actor's inline environments. It answers as an env server does."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from rollcast.envserver.client.inline_link import InlineLink
from rollcast.envserver.local.looking import answer_look
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, ProtocolError
from rollcast.proto.previews import Preview
from rollcast.proto.sockets import Listener, RefusalError, error_reply
from rollcast.runtime.errors import explain
from rollcast.runtime.lifeline import set_watchdog

_RENDER_TIMEOUT_S = 20.0
"""Less than the silence that a rank allows an actor, so that a hang is known to be a render's."""


class ViewerEndpoint:
    """Answers `watch` and `look`, between an actor's steps.

    The file `marker` exists only during a render, so the rank can tell if one ended this process.
    It is None if the recipe has rendering turned off.
    """

    def __init__(
        self,
        binds: Sequence[Address],
        name: str,
        links: Callable[[], Mapping[int, tuple[int, InlineLink]]],
        marker: Path | None,
    ) -> None:
        """`links` returns the epoch and the link of each group that has been reset."""
        self._listener = Listener(*binds)
        self.socket = self._listener.socket
        self._name = name
        self._links = links
        self._marker = marker

    def answer(self) -> None:
        """Answer one request, if there is one. Any error goes to the viewer, and nowhere else."""
        if request := self._listener.receive():
            try:
                reply = self._reply_to(request.message)
            except Exception as error:
                reply = error_reply(error)
            self._listener.reply(request, reply)

    def close(self) -> None:
        self._listener.close()

    def _reply_to(self, request: Message) -> Message:
        links = self._links()
        if request.kind == "watch":
            groups = [{"group": group, "size": link.size} for group, (_, link) in links.items()]
            return Message("watching", {"name": self._name, "groups": groups})
        if request.kind != "look":
            raise ProtocolError(f"An actor takes watch and look, not {request.kind!r:.40}.")
        if (group := request.field("group", int)) not in links:
            raise RefusalError("not_open", f"Group {group} has not been reset yet.")
        epoch, link = links[group]
        started = time.perf_counter()
        reply = answer_look(request, partial(self._look, link), link.size, [epoch, link.seq])
        return reply._replace(fields={**reply.fields, "seconds": time.perf_counter() - started})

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
