"""A server's control process, which listens at the address that users type.

It describes the environment, assigns groups to workers and replaces workers that die. Single steps
never pass through it, and it runs none of the environment's code, so it outlives any fault.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from itertools import chain, filterfalse
from pathlib import Path
from typing import Any

import zmq

from rollcast.envserver.recipe import Recipe
from rollcast.envserver.server.allocator import GroupAllocator
from rollcast.envserver.server.residents import Residents, missing_packages
from rollcast.proto.access.refusals import RefusalLog
from rollcast.proto.addresses import Address, ipc_folder
from rollcast.proto.codec import Message, ProtocolError
from rollcast.proto.network.speed import answer_probe
from rollcast.proto.sockets import Listener, Request
from rollcast.runtime.children import Child, started_despite_kills, stop_children
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import Channel, inherited_scratch, run_child
from rollcast.runtime.release import release

log = logging.getLogger(__name__)


def serve(
    recipe: Recipe,
    capacity: int,
    workers: int,
    binds: Sequence[Address],
    ready: Callable[[list[Address]], None],
    worker_ports: range = range(0),
) -> None:
    """Run an env server until interrupted. Call `ready` with its addresses once it is up."""
    recipe = replace(recipe, batch=capacity) if recipe.batch is None else recipe
    with ExitStack() as stack:
        listener = stack.enter_context(closing(Listener(*binds, refusals=RefusalLog())))
        folder = stack.enter_context(ipc_folder(inherited_scratch()))
        pool = stack.enter_context(closing(_WorkerPool(recipe, folder, binds, worker_ports)))
        description = pool.start(workers)
        capacity = max(capacity, description.get("batch", 0))  # a simulator may fix its own size
        ready(listener.addresses)
        welcome = {"description": description, "capacity": capacity, "workers": workers}
        welcome |= dict.fromkeys(("saves", "probes", "compresses"), True)
        welcome |= {"release": release(), "lacks": missing_packages()}
        residents = stack.enter_context(closing(Residents(listener, folder)))
        allocator = GroupAllocator(capacity, workers)
        _ControlLoop(listener, pool, allocator, residents, Message("welcome", welcome)).run()


class _WorkerPool:
    """Worker processes, replaced when they die. They listen wherever the server does."""

    def __init__(
        self, recipe: Recipe, folder: Path, binds: Sequence[Address], ports: range
    ) -> None:
        self._recipe = recipe
        self._folder = folder
        self._binds = binds
        self._ports = ports
        self.children: dict[int, Child] = {}
        self.endpoints: dict[int, dict[str, Any]] = {}
        """The `path` and `port` of each worker that is up."""
        self._rendering: dict[int, bool] = {}
        """Whether each worker is in the middle of its first render, which may kill it."""

    def start(self, count: int) -> dict[str, Any]:
        """Wait for the first workers, and return the environment's description."""
        for index in range(count):
            self._spawn(index, describe=index == 0)
        reports = [self._first_report(index) for index in range(count)]
        return reports[0]["description"]

    def restart_exited(self) -> None:
        """Read each worker's report, and replace any worker that has died."""
        for index in self.children:
            try:
                self._read_report(index, 0)
            except RollcastError as error:
                log.warning("%s Starting another.", error)
                if self._rendering.pop(index, False):
                    log.warning("It was rendering, so viewers will be shown observations.")
                    self._recipe = replace(self._recipe, renders=False)
                self._replace(index, describe=False)

    def close(self) -> None:
        stop_children(self.children.values())

    def _first_report(self, index: int) -> Any:
        return started_despite_kills(
            lambda: self._read_report(index, None), lambda: self._replace(index, index == 0)
        )

    def _replace(self, index: int, describe: bool) -> None:
        stop_children([self.children[index]])
        self.endpoints.pop(index, None)
        self._spawn(index, describe)

    def _spawn(self, index: int, describe: bool) -> None:
        path = self._folder / str(index)
        path.unlink(missing_ok=True)
        # A host stays as it was typed, since that decides whether the worker needs the key.
        binds = [
            Address(path=str(path)) if bind.path else Address(bind.host) for bind in self._binds
        ]
        spec = {
            "recipe": asdict(self._recipe),
            "binds": list(map(str, binds)),
            "ports": [self._ports.start, self._ports.stop],
            "describe": describe,
        }
        self.children[index] = Child(
            f"Worker {index}", "rollcast.envserver.server.worker", spec, scratch=self._folder
        )

    def _read_report(self, index: int, timeout_s: float | None) -> Any:
        report = self.children[index].report(timeout_s)
        if report and "rendering" in report:
            self._rendering[index] = report["rendering"]
        elif report:
            bound = map(Address.parse, report["addresses"])
            self.endpoints[index] = dict(
                ("path", a.path) if a.path else ("port", a.port) for a in bound
            )
        return report


class _ControlLoop:
    """Answers the requests that come to the server's own address."""

    def __init__(
        self,
        listener: Listener,
        pool: _WorkerPool,
        allocator: GroupAllocator,
        residents: Residents,
        welcome: Message,
    ):
        self._listener = listener
        self._pool = pool
        self._allocator = allocator
        self._residents = residents
        self._welcome = welcome
        self._name = welcome.fields["description"]["name"]
        self._served_run: str | None = None

    def run(self) -> None:
        postponed: list[Request] = []
        while True:
            poller = zmq.Poller()
            for socket in (self._listener.socket, *self._residents.sockets):
                poller.register(socket, zmq.POLLIN)
            for child in self._pool.children.values():
                poller.register(child.channel.fileno(), zmq.POLLIN)
            poller.poll(1000)
            self._pool.restart_exited()
            requests = chain(postponed, iter(self._listener.receive, None))
            postponed = []
            for request in filterfalse(self._residents.took, requests):
                try:
                    reply = self._answer(request)
                except RollcastError as error:
                    self._listener.refuse(request, error)
                    continue
                if reply is None:
                    postponed.append(request)
                else:
                    self._listener.reply(request, reply)
            self._residents.relay()
            self._allocator.expire(time.monotonic())
            self._clear_workers_if_run_changed()

    def _answer(self, asked: Request) -> Message | None:
        """Return the reply, or None while the worker that it needs is starting."""
        request = asked.message
        match request.kind:
            case "hello":
                return self._welcome
            case "hold":
                self._hold(request)
                return Message("held")
            case "release":
                self._allocator.release(request.field("run", str))
                return Message("released")
            case "open":
                return self._open(request)
            case "probe":
                return answer_probe(request)
            case "attend":
                self._hold(request)
                self._residents.start(asked)
                return Message("attending")
            case "watch":
                return Message("watching", {"name": self._name, "groups": self._groups()})
        raise ProtocolError(
            "This address takes hello, hold, open, release, watch, probe and attend, not "
            f"{request.kind!r:.40}."
        )

    def _hold(self, request: Message) -> None:
        self._allocator.hold(request.field("run", str), time.monotonic())
        self._clear_workers_if_run_changed()

    def _open(self, request: Message) -> Message | None:
        run = request.field("run", str)
        wanted = {name: request.field(name, int) for name in ("group", "epoch", "size")}
        self._hold(request)
        worker = self._allocator.assign_worker(**wanted)
        if (endpoint := self._pool.endpoints.get(worker)) is None:
            return None
        self._pool.children[worker].channel.send({"admit": {"run": run, **wanted}})
        return Message("opened", endpoint)

    def _groups(self) -> list[dict[str, Any]]:
        return [
            {"group": group, "size": size, **endpoint}
            for group, size, worker in self._allocator.open_groups
            if (endpoint := self._pool.endpoints.get(worker))
        ]

    def _clear_workers_if_run_changed(self) -> None:
        """Close the last run's environments when the hold changes hands."""
        if self._served_run != self._allocator.run:
            self._served_run = self._allocator.run
            self._residents.close()
            log.info("Serving a run." if self._served_run else "Free for the next run.")
            for child in self._pool.children.values():
                child.channel.send({"clear": True})


def main(spec: dict[str, Any], parent: Channel) -> None:
    """Run as the server that a training run starts for itself."""
    serve(
        Recipe(**spec["recipe"]),
        spec["capacity"],
        spec["workers"],
        list(map(Address.parse, spec["binds"])),
        lambda addresses: parent.send({"addresses": list(map(str, addresses))}),
    )


if __name__ == "__main__":
    run_child(main)
