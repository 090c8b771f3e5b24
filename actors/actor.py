"""An actor process: keeps all its groups in flight, and acts for whichever has answered."""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import Any

import zmq

from rollcast.accel.backend import DeviceError
from rollcast.accel.devices import load_backend
from rollcast.actors.job import Job
from rollcast.actors.rollout_worker import RolloutWorker
from rollcast.envserver.recipe import Recipe
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message
from rollcast.proto.connection import TICK_S, Connection, NoReplyError, Waiting, wait_for
from rollcast.runtime.lifeline import Channel, run_child
from rollcast.runtime.startup import without_gc_of_imports

_HEARTBEAT_S = 1.0
_JOIN_TIMEOUT_S = 3600.0  # a rank that has died ends this process by its lifeline
_READABLE = int(zmq.POLLIN)


def main(spec: dict[str, Any], parent: Channel | None) -> None:
    """With no `parent`, this is a thread of the rank's."""
    inline = Recipe(**spec["recipe"]) if spec["recipe"] else None
    with closing(Connection(Address.parse(spec["rank"]))) as rank:
        reply = wait_for(rank.ask(Message("join", {"token": spec["token"]}), _JOIN_TIMEOUT_S))
        job = Job(**reply.field("job", dict))
        try:
            with without_gc_of_imports() if parent else nullcontext():
                backend = load_backend(spec["device"], learns=False, bitstream=spec["bitstream"])
            with closing(
                RolloutWorker(job, backend, inline, spec["trusted"], bool(parent))
            ) as rollout_worker:
                work(rank, rollout_worker, lambda: False)
        except DeviceError as error:  # another actor would only fail in the same way
            rank.send(Message("fatal", {"cause": str(error)}))
            if parent:
                parent.receive(None)


def work(rank: Connection, rollout_worker: RolloutWorker, should_leave: Callable[[], bool]) -> bool:
    """Return True once the rank has let this actor go, or False if they have lost each other."""
    # Each rollout under way, with the socket that it waits on, or None if it can go on now.
    awaited: dict[Waiting[Message], zmq.Socket | None] = {}
    next_tick = next_heartbeat = 0.0
    while True:
        sockets = [(s, _READABLE) for s in (rank.socket, *awaited.values()) if s is not None]
        timeout_ms = int(TICK_S * 1000) if len(sockets) > len(awaited) else 0
        if timeout_ms:
            with rollout_worker.stopwatch(
                "waiting for environments" if awaited else "waiting for the learner"
            ):
                readable = dict(zmq.zmq_poll(sockets, timeout_ms))
        else:
            readable = dict(zmq.zmq_poll(sockets, 0))
        if rank.socket in readable:
            for message in iter(rank.receive, None):
                if message.kind == "credit":
                    awaited[rollout_worker.collect(message)] = None
                elif message.kind in ("bye", "rejoin"):
                    return message.kind == "bye"

        now = time.monotonic()
        if ticked := now >= next_tick:
            next_tick = now + TICK_S
            try:
                rank.check()
            except NoReplyError:
                return any(message.kind == "bye" for message in iter(rank.receive, None))
        if now >= next_heartbeat and (awaited or should_leave()):
            next_heartbeat = now + _HEARTBEAT_S
            rank.send(Message("leave" if should_leave() else "alive"))

        for rollout, socket in list(awaited.items()):
            if ticked or socket is None or socket in readable:
                try:
                    awaited[rollout] = next(rollout)
                except StopIteration as done:
                    del awaited[rollout]
                    rank.send(done.value)


if __name__ == "__main__":
    run_child(main)
