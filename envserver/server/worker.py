"""A worker process: steps its groups for clients, which talk to it directly."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from rollcast.envserver.local.factory import describe, describe_built_in, make_group
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.server.group_host import GroupHost, GroupId
from rollcast.proto.access.refusals import RefusalLog
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, ProtocolError
from rollcast.proto.polling import Poller
from rollcast.proto.shared.channel import ChannelClosedError, WorkerChannel
from rollcast.proto.sockets import Listener, Request, error_reply
from rollcast.runtime.lifeline import Channel, run_child, set_watchdog

log = logging.getLogger(__name__)
MAX_TIMEOUT_S = 10**8
_SLOW_STEP_S = 4e-3
"""The step time above which a worker stops spinning, since that would waste a core."""


def main(spec: dict[str, Any], server: Channel) -> None:
    recipe = Recipe(**spec["recipe"])
    description = describe(recipe).to_data() if spec["describe"] else None
    if describe_built_in(recipe):  # Numba loads now, and not under the first reset's time-out
        make_group(recipe, 1).close()
    host = GroupHost(replace(recipe, batch=None))
    binds = map(Address.parse, spec["binds"])
    ports = range(*spec["ports"])
    with closing(Listener(*binds, ports=ports, refusals=RefusalLog())) as listener:
        server.send({"addresses": list(map(str, listener.addresses)), "description": description})
        try:
            _WorkerLoop(listener, host, server).run()
        finally:
            host.clear()


class _WorkerLoop:
    """Answers the server's commands, requests over ZeroMQ, and steps through channels."""

    def __init__(self, listener: Listener, host: GroupHost, server: Channel) -> None:
        self._listener = listener
        self._host = host
        self._server = server
        self._channels: dict[int, tuple[WorkerChannel, GroupId]] = {}
        """Each open channel and its group, by file descriptor. A group has one at most."""
        self._has_rendered = False
        self._poller = Poller()
        self._spins = False

    def run(self) -> None:
        control_pipe = self._server.fileno()
        # This file signals only changes, so after any use the socket is read until it is empty.
        socket_file = self._listener.socket.fileno()
        self._poller.watch(control_pipe)
        self._poller.watch(socket_file)
        may_have_request = True
        request = None
        while True:
            if may_have_request and request is None:
                request = self._listener.receive()
                may_have_request = request is not None
            readable: Any = self._poller.wait(0 if request else -1, self._spins)
            # Commands come first: the server admits a group here before it sends the client here.
            if control_pipe in readable:
                self._obey(self._server.receive())
                continue
            self._spins = False
            for file in readable:
                if file == socket_file:
                    may_have_request = True
                else:
                    self._step(*self._channels[file])
            if request:
                self._reply(request)
                request = None

    def _obey(self, command: dict[str, Any]) -> None:
        if "admit" in command:
            self._host.admit(**command["admit"])
        else:
            self._host.clear()
        self._close_channels(lambda group: not self._host.is_open(group))

    def _step(self, channel: WorkerChannel, group: GroupId) -> None:
        try:
            if (request := channel.receive_action()) is None:
                return
            action, seq, timeout_s = request
            step = None
            began = time.time()
            started = time.perf_counter()
            if timeout_s >= 0:
                set_watchdog(min(timeout_s, MAX_TIMEOUT_S))
                step = self._host.step(group, seq, action)
            if step is None:
                channel.decline()
            else:
                seconds = time.perf_counter() - started
                channel.send_step(step, seq, seconds, began)
                self._spins = seconds < _SLOW_STEP_S
        except Exception as error:
            if not isinstance(error, ChannelClosedError):
                log.exception("Group %d's step could not be shared", group.group)
            self._close_channels(group.__eq__)
        finally:
            set_watchdog(0)  # after the reply, so that the client need not wait for it

    def _reply(self, request: Request) -> None:
        # If rendering kills this worker, the server then turns it off for the next one.
        is_first_render = request.message.kind == "look" and not self._has_rendered
        if is_first_render:
            self._server.send({"rendering": True})
        reply = _answer(self._host, request.message)
        if is_first_render:
            self._server.send({"rendering": False})
            self._has_rendered = reply.kind == "looked"
        fields = request.message.fields
        if reply.kind == "stepped" and fields.get("share") and self._open_channel(fields):
            reply = reply._replace(fields={**reply.fields, "shared": True})
        self._listener.reply(request, reply)

    def _open_channel(self, fields: Mapping[str, Any]) -> bool:
        """Connect to the shared memory that a step offered, and return whether that worked."""
        group = GroupId(fields["run"], fields["group"], fields["epoch"])
        if channel := WorkerChannel.connect(fields["share"], self._host.shape_of(group)):
            self._close_channels(group.__eq__)
            self._channels[channel.fileno] = channel, group
            self._poller.watch(channel.fileno)
        return channel is not None

    def _close_channels(self, is_unwanted: Callable[[GroupId], bool]) -> None:
        for channel, group in list(self._channels.values()):
            if is_unwanted(group):
                del self._channels[channel.fileno]
                self._poller.unwatch(channel.fileno)
                channel.close()


def _answer(host: GroupHost, request: Message) -> Message:
    """Handle a request under its watchdog, and add the time that it took to the reply."""
    try:
        timeout_s = request.fields.get("timeout_s", 0)
        if type(timeout_s) not in (int, float) or not timeout_s >= 0:
            raise ProtocolError("`timeout_s` must be a number of seconds, or 0 for no limit.")
        set_watchdog(min(timeout_s, MAX_TIMEOUT_S))
        fields = {"began": time.time()} if "traced" in request.fields else {}
        started = time.perf_counter()
        reply = host.handle(request)
        fields["seconds"] = time.perf_counter() - started
        return Message(reply.kind, {**reply.fields, **fields}, reply.arrays)
    except Exception as error:
        return error_reply(error)
    finally:
        set_watchdog(0)


if __name__ == "__main__":
    run_child(main)
