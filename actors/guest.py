"""`actor`: joins a run that is under way, and works for it until either has had enough."""

import logging
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from importlib.metadata import version

from rollcast.accel.backend import Backend
from rollcast.actors.actor import work
from rollcast.actors.job import Job
from rollcast.actors.rollout_worker import RolloutWorker
from rollcast.envserver.client.servers import endpoint_of
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message
from rollcast.proto.connection import Connection, NoReplyError, wait_for
from rollcast.proto.sockets import RefusalError
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.signals import deferred_stop

log = logging.getLogger(__name__)
_TRY_S = 3.0


def run_guest(
    find: Callable[[], Address], backend: Backend, trusted: Sequence[str], timeout_s: float
) -> None:
    """`find` is asked before each try, since a run that is resumed may be somewhere new."""
    deadline = time.monotonic() + timeout_s
    with deferred_stop(at_once=True) as stop:
        while True:
            with ExitStack() as stack:
                try:
                    rank, job = _join(find(), stack)
                except NoReplyError as error:
                    if time.monotonic() > deadline:
                        raise RollcastError(
                            f"No run answered within {timeout_s:g} s. {error} Give the address "
                            "that the run printed, or raise --connect-timeout."
                        ) from None
                    time.sleep(0.2)
                    continue
                rollout_worker = stack.enter_context(
                    closing(RolloutWorker(job, backend, None, trusted))
                )
                rank.send(Message("ready", {"host": socket.gethostname()}))
                log.info("Acting for the run at %s. Ctrl-C hands its groups back.", rank.address)
                stop.at_once = False
                if work(rank, rollout_worker, lambda: bool(stop.signal)) or stop.signal:
                    log.info("Left the run." if stop.signal else "The run has ended.")
                    return
            log.info("Lost the run. Trying to join it again.")
            stop.at_once = True
            deadline = time.monotonic() + timeout_s


def _join(address: Address, stack: ExitStack) -> tuple[Connection, Job]:
    rank = stack.enter_context(closing(Connection(address)))
    enquiry = Message("enquire", {"release": version("rollcast")})
    if elsewhere := wait_for(rank.ask(enquiry, _TRY_S, patient=True)).fields.get("address"):
        rank = stack.enter_context(closing(Connection(Address.parse(elsewhere))))
    join = Message("join", {"outside": not rank.address.path})
    reply = wait_for(rank.ask(join, _TRY_S, patient=True))
    # Before taking any group, so that a badly placed actor costs the run nothing.
    for server in map(Address.parse, reply.field("needs", list)):
        groups = _try(server, "watch").fields.get("groups", [])
        for worker in {endpoint_of(server, Message("group", group)) for group in groups}:
            _try(worker, "hello")
    return rank, Job(**reply.field("job", dict))


def _try(address: Address, kind: str) -> Message:
    """A refusal is an answer too."""
    try:
        with closing(Connection(address)) as peer:
            return wait_for(peer.ask(Message(kind), _TRY_S, patient=True))
    except RefusalError:
        return Message("error")
    except NoReplyError:
        raise NoReplyError(f"Its env server at {address} cannot be reached from here.") from None
