"""Finds env servers, and reserves them for the length of a run."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, ProtocolError
from rollcast.proto.connection import Connection, NoReplyError, Waiting, wait_for, wait_for_all
from rollcast.proto.description import Description
from rollcast.proto.sockets import RefusalError
from rollcast.runtime.errors import RollcastError

_RENEW_S = 0.5
_REPLY_TIMEOUT_S = 2.0
_MOST_AT_ONCE = 32
"""The most servers that are greeted at once, since each takes several file descriptors."""


class UnreachableError(RollcastError):
    """A server did not answer in time, or another run holds it."""


class ServerInfo(NamedTuple):
    """A server's reply to `hello`. `capacity` is the number of environments that it can host."""

    address: Address
    description: Description
    capacity: int
    workers: int
    takes_probes: bool = False
    release: str = ""
    """The server's Rollcast version, if it can start an actor beside its workers."""
    lacks: Sequence[str] = ()
    """The packages that the server still needs in order to start such an actor."""


def ask_server(server: Connection, message: Message, timeout_s: float) -> Waiting[Message]:
    """Send a request, retrying until the deadline while the server is down or held by another."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return (yield from server.ask(message, deadline - time.monotonic()))
        except NoReplyError:
            problem = (
                f"No env server answered at {server.address} within {timeout_s:g} s. Start one "
                "there with `envserver ENV --bind ADDRESS`, check environment.servers, or raise "
                "environment.connect_timeout_s."
            )
        except RefusalError as refusal:
            if refusal.code != "busy":
                raise
            problem = (
                f"Another run holds the env server at {server.address}. Wait for that run to end, "
                "or start another server."
            )
        if time.monotonic() >= deadline:
            raise UnreachableError(problem)
        yield server.socket


def query_servers(addresses: Sequence[Address], timeout_s: float) -> list[ServerInfo]:
    """Ask each server what it serves, and check that one policy can play them all."""
    return read_welcomes(addresses, greet_servers(addresses, timeout_s))


def greet_servers(addresses: Sequence[Address], timeout_s: float) -> list[dict[str, Any]]:
    """Return the fields of each server's reply to `hello`."""

    def greet(address: Address) -> Waiting[dict[str, Any]]:
        with _as_env_server(address), closing(Connection(address)) as server:
            return dict((yield from ask_server(server, Message("hello"), timeout_s)).fields)

    welcomes = []
    for first in range(0, len(addresses), _MOST_AT_ONCE):
        welcomes += wait_for_all([greet(x) for x in addresses[first : first + _MOST_AT_ONCE]])
    return welcomes


def read_welcomes(
    addresses: Sequence[Address], welcomes: Sequence[dict[str, Any]]
) -> list[ServerInfo]:
    servers = []
    for address, fields in zip(addresses, welcomes, strict=True):
        with _as_env_server(address):
            welcome = Message("welcome", {"probes": False, "release": "", "lacks": []} | fields)
            description = Description.from_data(welcome.field("description", dict))
            capacity = welcome.field("capacity", int)
            workers = welcome.field("workers", int)
            lacks = [str(name) for name in welcome.field("lacks", list)]
            offers = welcome.field("probes", bool), welcome.field("release", str), lacks
        servers.append(ServerInfo(address, description, capacity, workers, *offers))
        if description.interface != servers[0].description.interface:
            raise RollcastError(
                f"The servers' spaces differ.\n  {addresses[0]} serves {servers[0].description}\n"
                f"  {address} serves {description}\nStart them all with the same environment, "
                "arguments and wrappers, or take one out of environment.servers."
            )
    return servers


@contextmanager
def _as_env_server(address: Address) -> Iterator[None]:
    try:
        yield
    except (ProtocolError, RefusalError) as error:
        raise RollcastError(
            f"{address} did not answer as an env server does. {error} Give the address that "
            "`envserver` printed."
        ) from None


def endpoint_of(server: Address, opened: Message) -> Address:
    """Return the address at which to step a group. It is always on the server's own machine."""
    if "path" in opened.fields and server.path:
        return Address(path=opened.field("path", str))
    if "port" in opened.fields and server.host:
        return Address(server.host, opened.field("port", int))
    return server


class ServerHolds:
    """Reserves env servers for one run, by heartbeats that stop if this process dies."""

    def __init__(self, addresses: Sequence[Address], run: str, timeout_s: float | None) -> None:
        """Wait up to `timeout_s` for each server to confirm the hold or, with None, not at all."""
        self._run = run
        self._done = threading.Event()
        self._threads: list[threading.Thread] = []
        self.last_heard: dict[str, float] = {}
        """When each server last confirmed the hold."""
        try:
            for address in addresses:
                if timeout_s is not None:
                    with closing(Connection(address)) as server:
                        wait_for(ask_server(server, Message("hold", {"run": run}), timeout_s))
                thread = threading.Thread(
                    target=self._renew_until_closed, args=[address], daemon=True
                )
                self._threads.append(thread)
                thread.start()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join()

    def _renew_until_closed(self, address: Address) -> None:
        while not self._done.is_set():
            # A new connection after each failure, so that nothing queues for a server that is gone.
            with suppress(RollcastError), closing(Connection(address)) as server:
                while not self._done.is_set():
                    wait_for(server.ask(Message("hold", {"run": self._run}), _REPLY_TIMEOUT_S))
                    self.last_heard[str(address)] = time.monotonic()
                    self._done.wait(_RENEW_S)
                wait_for(server.ask(Message("release", {"run": self._run}), _REPLY_TIMEOUT_S))
            self._done.wait(_RENEW_S)
