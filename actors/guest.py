"""A guest: an actor that a user starts, which joins a running run and may leave at any time."""

import logging
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

from rollcast.accel.backend import Backend
from rollcast.actors.actor import serve_rank
from rollcast.actors.job import Job
from rollcast.actors.rollout_worker import RolloutWorker
from rollcast.envserver.client.servers import endpoint_of
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message
from rollcast.proto.connection import Connection, NoReplyError, wait_for
from rollcast.proto.network.neighbours import Borrower, meet_neighbours
from rollcast.proto.network.speed import NEAR_S, measure_link
from rollcast.proto.sockets import RefusalError
from rollcast.runtime.config import updated
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.release import release
from rollcast.runtime.signals import deferred_stop

log = logging.getLogger(__name__)
_CONNECT_S = 3.0


def run_guest(
    find: Callable[[], Address], backend: Backend, trusted: Sequence[str], timeout_s: float
) -> None:
    """Act for a run until it ends or a signal comes, and join it again if the link is lost.

    `find` returns the run's address. It is called before each attempt, since a resumed run may
    have moved.
    """
    deadline = time.monotonic() + timeout_s
    with deferred_stop(at_once=True) as stop:
        while True:
            with ExitStack() as stack:
                try:
                    rank, job, links = _join(find(), stack)
                except NoReplyError as error:
                    if time.monotonic() > deadline:
                        raise RollcastError(
                            f"No run answered within {timeout_s:g} s. {error} Give the address "
                            "that the run printed, or raise --connect-timeout."
                        ) from None
                    time.sleep(0.2)
                    continue
                worker = stack.enter_context(closing(RolloutWorker(job, backend, None, trusted)))
                receive = None
                if links["far"] or rank.compresses or not rank.address.is_private:
                    neighbours = stack.enter_context(closing(meet_neighbours(rank, job.run)))
                    links["borrows"] = isinstance(neighbours, Borrower)
                    receive = neighbours.receive
                    if links["borrows"]:
                        log.info("Taking the weights from another guest on this machine.")
                rank.send(Message("ready", {"host": socket.gethostname()} | links))
                log.info("Acting for the run at %s. Ctrl-C hands its groups back.", rank.address)
                stop.at_once = False
                if (
                    serve_rank(rank, worker, lambda: bool(stop.signal), None, receive)
                    or stop.signal
                ):
                    log.info("Left the run." if stop.signal else "The run has ended.")
                    return
            log.info("Lost the run. Trying to join it again.")
            stop.at_once = True
            deadline = time.monotonic() + timeout_s


def _join(address: Address, stack: ExitStack) -> tuple[Connection, Job, dict[str, Any]]:
    """Connect to the rank that `address` directs this guest to. Also return its job and links."""
    rank = stack.enter_context(closing(Connection(address)))
    enquiry = Message("enquire", {"release": release()})
    directed = wait_for(rank.ask(enquiry, _CONNECT_S, patient=True))
    if other_rank := directed.fields.get("address"):
        rank = stack.enter_context(closing(Connection(Address.parse(other_rank))))
    to_rank = measure_link(rank, _CONNECT_S)
    rank.compresses = to_rank.is_narrow
    join = Message("join", {"outside": not rank.address.path})
    reply = wait_for(rank.ask(join, _CONNECT_S, patient=True))
    # Probe the servers before taking a group, so that a guest that is cut off costs no restart.
    speeds = {}
    for name in reply.field("needs", list):
        server = Address.parse(name)
        groups = _probe(server, "watch").fields.get("groups", [])
        for worker in {endpoint_of(server, Message("group", group)) for group in groups}:
            _probe(worker, "hello")
        if (welcome := _probe(server, "hello")).kind == "welcome":
            with closing(Connection(server)) as peer:
                speeds[name] = measure_link(peer, _CONNECT_S, "probes" in welcome.fields)
    narrow = [name for name, speed in speeds.items() if speed.is_narrow]
    round_trips = {name: speed.round_trip_s for name, speed in speeds.items()}
    links = {"far": to_rank.round_trip_s > NEAR_S, "round_trips": round_trips}
    return rank, updated(Job(**reply.field("job", dict)), narrow_servers=narrow), links


def _probe(address: Address, kind: str) -> Message:
    """Send a request, and raise if nothing is there. A peer may refuse it, or be in a long step."""
    with closing(Connection(address)) as peer:
        try:
            return wait_for(peer.ask(Message(kind), _CONNECT_S))
        except (RefusalError, NoReplyError) as error:
            if isinstance(error, RefusalError) or peer.is_connected:
                return Message("error")
    raise NoReplyError(f"Its env server at {address} cannot be reached from here.")
