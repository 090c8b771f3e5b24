"""Talks to env servers, and serves an environment from a thread of the test's own process."""

import threading
from contextlib import closing, contextmanager, nullcontext

import pytest

from rollcast.envserver.client.served_link import ServedLink
from rollcast.envserver.client.servers import query_servers
from rollcast.envserver.local.factory import describe
from rollcast.envserver.server.group_host import GroupHost
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message
from rollcast.proto.connection import Connection, wait_for
from rollcast.proto.sockets import Listener, RefusalError, error_reply

RUN = "run"
TIMEOUT_S = 30


def ask(connection, kind, arrays=None, **fields):
    return wait_for(connection.ask(Message(kind, fields, arrays or {}), TIMEOUT_S))


def refusal_code(connection, kind, arrays=None, **fields):
    with pytest.raises(RefusalError) as error:
        ask(connection, kind, arrays, **fields)
    return error.value.code


@contextmanager
def connected(address):
    """Connect to a server, and afterwards release `RUN`'s hold so that another test can use it."""
    with closing(Connection(Address.parse(address))) as server:
        try:
            yield server
        finally:
            ask(server, "release", run=RUN)


@contextmanager
def link_to(address, size=2, release=True):
    """Link to group 0 of `RUN`. A server that will be killed cannot be released afterwards."""
    (info,) = query_servers([Address.parse(address)], TIMEOUT_S)
    link = ServedLink(info.address, info.description, RUN, 0, 0, size, TIMEOUT_S, TIMEOUT_S)
    with connected(address) if release else nullcontext(), closing(link):
        yield link


@contextmanager
def thread_server(recipe, capacity):
    """Yield the address of a real socket in front of a worker's logic. It grants every hold."""
    host = GroupHost(recipe)
    welcome = {"description": describe(recipe).to_data(), "capacity": capacity, "workers": 1}
    done = threading.Event()

    def answer(request):
        match request.kind:
            case "hello":
                return Message("welcome", welcome)
            case "hold":
                return Message("held")
            case "release":
                return Message("released")
            case "open":
                host.admit(*(request.fields[name] for name in ("run", "group", "epoch", "size")))
                return Message("opened")
        try:
            return host.handle(request)
        except Exception as error:
            return error_reply(error)

    def serve():
        while not done.is_set():
            if listener.socket.poll(20) and (request := listener.receive()):
                listener.reply(request, answer(request.message))

    with closing(Listener(Address("127.0.0.1"))) as listener:
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield str(listener.address)
        finally:
            done.set()
            thread.join()
            host.clear()
