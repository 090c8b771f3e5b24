"""Finds env servers, and holds them for the length of a run."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message, ProtocolError
from rollcast.proto.connection import Connection, NoReplyError, Waiting, wait_for
from rollcast.proto.description import Description
from rollcast.proto.sockets import RefusalError
from rollcast.runtime.errors import RollcastError

_RENEW_S = 0.5


class UnreachableError(RollcastError):
    """A server that is not there, which trying a group again will not cure."""


class Offer(NamedTuple):
    address: Address
    description: Description
    capacity: int
    workers: int


def ask_server(server: Connection, message: Message, timeout_s: float) -> Waiting[Message]:
    """Ask until the deadline, through a server's restart or a dead run's hold on it."""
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


def survey(addresses: Sequence[Address], timeout_s: float) -> list[Offer]:
    """Return what each server offers, having checked that one policy can play them all."""
    offers = []
    for address in addresses:
        try:
            with closing(Connection(address)) as server:
                welcome = wait_for(ask_server(server, Message("hello"), timeout_s))
            description = Description.from_data(welcome.field("description", dict))
            sizes = welcome.field("capacity", int), welcome.field("workers", int)
        except (ProtocolError, RefusalError) as error:
            raise RollcastError(
                f"{address} did not answer as an env server does. {error} Give the address that "
                "`envserver` printed."
            ) from None
        offers.append(Offer(address, description, *sizes))
        if description.interface != offers[0].description.interface:
            raise RollcastError(
                f"The servers' spaces differ.\n  {addresses[0]} serves {offers[0].description}\n"
                f"  {address} serves {description}\nStart them all with the same environment, "
                "arguments and wrappers, or take one out of environment.servers."
            )
    return offers


@contextmanager
def holding(addresses: Sequence[Address], run: str, timeout_s: float) -> Iterator[None]:
    """Keep other runs off these servers, by heartbeats that stop if this process dies."""
    hold = Message("hold", {"run": run})
    servers: list[Connection] = []
    lock, done = threading.Lock(), threading.Event()

    def renew() -> None:
        while not done.wait(_RENEW_S):
            with lock:
                for server in servers:
                    # A server that has gone is its groups' business.
                    with suppress(RollcastError):
                        wait_for(server.ask(hold, 0))

    def release(server: Connection) -> None:
        with closing(server), suppress(RollcastError):
            wait_for(server.ask(Message("release", {"run": run}), 1.0))

    heart = threading.Thread(target=renew, daemon=True)
    heart.start()
    with ExitStack() as releases:
        try:
            for address in addresses:
                server = Connection(address)
                releases.callback(release, server)
                wait_for(ask_server(server, hold, timeout_s))
                with lock:
                    servers.append(server)
            yield
        finally:
            done.set()
            heart.join()
