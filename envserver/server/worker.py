"""A worker process: steps its groups for clients, which talk to it directly."""

import time
from contextlib import closing
from typing import Any

import zmq

from rollcast.envserver.local.factory import describe
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.server.group_host import GroupHost
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, ProtocolError
from rollcast.proto.refusals import RefusalLog
from rollcast.proto.sockets import Listener, error_reply
from rollcast.runtime.lifeline import Channel, run_child, set_watchdog

MAX_TIMEOUT_S = 10**8


def main(spec: dict[str, Any], server: Channel) -> None:
    recipe = Recipe(**spec["recipe"])
    description = describe(recipe).to_data() if spec["describe"] else None
    host = GroupHost(recipe)
    binds = map(Address.parse, spec["binds"])
    ports = range(*spec["ports"])
    with closing(Listener(*binds, ports=ports, refusals=RefusalLog())) as listener:
        server.send({"addresses": list(map(str, listener.addresses)), "description": description})
        try:
            _serve(listener, host, server)
        finally:
            host.clear()


def _serve(listener: Listener, host: GroupHost, server: Channel) -> None:
    control_pipe: Any = server.fileno()
    watched = [(listener.socket, int(zmq.POLLIN)), (control_pipe, int(zmq.POLLIN))]
    has_rendered = False
    while True:
        # Commands come first: the server admits a group here before it sends the client here.
        if control_pipe in dict(zmq.zmq_poll(watched)):
            command = server.receive()
            if "admit" in command:
                host.admit(**command["admit"])
            else:
                host.clear()
        elif request := listener.receive():
            # If rendering kills this worker, the server then turns it off for the next one.
            is_first_render = request.message.kind == "look" and not has_rendered
            if is_first_render:
                server.send({"rendering": True})
            reply = _answer(host, request.message)
            if is_first_render:
                server.send({"rendering": False})
                has_rendered = reply.kind == "looked"
            listener.reply(request, reply)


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
