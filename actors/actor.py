"""An actor's main loop: it collects for many groups at once, acting for whichever answers."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any

from rollcast.accel.backend import DeviceError
from rollcast.accel.devices import load_backend
from rollcast.actors.inline_endpoint import InlineEndpoint
from rollcast.actors.job import Job
from rollcast.actors.rollout_worker import RolloutWorker
from rollcast.actors.standby import load_collector, stand_by
from rollcast.envserver.recipe import Recipe
from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message
from rollcast.proto.connection import TICK_S, Connection, NoReplyError, Scheduler, wait_for
from rollcast.runtime.imports import UnpicklableError
from rollcast.runtime.lifeline import Channel, run_child
from rollcast.runtime.ownership import without_gc_of_imports

_HEARTBEAT_S = 1.0
JOIN_TIMEOUT_S = 3600.0  # no real limit is needed, since this process exits if its rank dies


def main(spec: dict[str, Any], parent: Channel | None) -> None:
    """Run an actor that its rank started. `parent` is None on a thread of the rank's process."""
    inline = Recipe(**spec["recipe"]) if spec["recipe"] else None
    loading = without_gc_of_imports if parent and not spec["has_users_code"] else nullcontext
    with closing(Connection(Address.parse(spec["rank"]))) as rank:
        joining = rank.ask(Message("join", {"token": spec["token"]}), JOIN_TIMEOUT_S)
        next(joining)  # the rank answers only once it has built its learner
        with loading():
            load_collector(inline)
        job = Job(**wait_for(joining).field("job", dict))
        try:
            with loading():
                backend = load_backend(spec["device"], learns=False, bitstream=spec["bitstream"])
            worker = RolloutWorker(job, backend, inline, spec["trusted"], supervised=bool(parent))
            with closing(worker), _inline_endpoint(spec, worker) as endpoint:
                serve_rank(rank, worker, lambda: False, endpoint)
        except (DeviceError, UnpicklableError) as error:  # another actor would fail in the same way
            rank.send(Message("fatal", {"cause": str(error)}))
            if parent:
                parent.receive(None)  # wait to be stopped, since an exit would count as a fault


def _inline_endpoint(
    spec: dict[str, Any], worker: RolloutWorker
) -> AbstractContextManager[InlineEndpoint | None]:
    if not (recipe := spec["recipe"]):
        return nullcontext()
    binds = list(map(Address.parse, spec["actor_binds"][spec["number"]]))
    marker = Path(spec["render_marker"]) if recipe["renders"] else None
    return closing(InlineEndpoint(binds, recipe["id"], worker, marker))


def serve_rank(
    rank: Connection,
    worker: RolloutWorker,
    should_leave: Callable[[], bool],
    endpoint: InlineEndpoint | None = None,
    receive: Callable[[], Message | None] | None = None,
) -> bool:
    """Collect a rollout for each credit that the rank sends.

    Return True when the rank says goodbye, or False if the connection is lost or must be made anew.
    `receive` reads the rank's messages, if they need more than `rank.receive`.
    """
    rollouts = Scheduler(rank.socket, endpoint.socket) if endpoint else Scheduler(rank.socket)
    next_check = 0.0
    next_heartbeat = 0.0
    while True:
        if rollouts.runnable:
            ready = rollouts.wait()
        else:
            stage = "waiting for environments" if rollouts.awaited else "waiting for the learner"
            with worker.stopwatch(stage):
                ready = rollouts.wait()
        for item in ready:
            if item is rank.socket:
                for message in iter(receive or rank.receive, None):
                    if message.kind == "credit":
                        rollouts.add(worker.collect(message, rank.send))
                    elif message.kind in ("bye", "rejoin"):
                        return message.kind == "bye"
            elif endpoint and item is endpoint.socket:
                endpoint.answer()
            else:
                try:
                    rollouts.resume(item)
                except StopIteration as done:
                    rank.send(done.value)

        now = time.monotonic()
        if now >= next_check:
            next_check = now + TICK_S
            try:
                rank.check()
            except NoReplyError:
                return any(message.kind == "bye" for message in iter(rank.receive, None))
        if now >= next_heartbeat and (rollouts.awaited or should_leave()):
            next_heartbeat = now + _HEARTBEAT_S
            rank.send(Message("leave" if should_leave() else "alive"))


if __name__ == "__main__":
    run_child(lambda _, parent: main(stand_by(parent), parent))
