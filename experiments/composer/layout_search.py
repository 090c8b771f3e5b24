"""A process that tries every layout's parts on this machine, and forecasts each layout's speed."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from itertools import product
from typing import Any, TypeVar

from rollcast.accel.backend import DeviceError
from rollcast.accel.devices import choose_device, find_devices, load_backend
from rollcast.agents.registry import make_agent
from rollcast.deploy.layout import (
    EnvPartition,
    LayoutConfig,
    choose_processes,
    choose_threads,
    partition_envs,
)
from rollcast.experiments.composer.forecast import Cost, Shape, Stepping, best_first, round_seconds
from rollcast.experiments.composer.link_timer import time_all_reduce, time_bus
from rollcast.experiments.composer.stage_timer import StageTimer
from rollcast.experiments.config.mappings import DEVICES, why_unsupported
from rollcast.experiments.config.resolve import resolve, with_sizes
from rollcast.experiments.training.env_servers import (
    query_given_servers,
    start_own_servers,
    use_given_servers,
)
from rollcast.proto.addresses import Address, ipc_folder
from rollcast.runtime.config import updated
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import Channel, run_child
from rollcast.runtime.machine import usable_cores

T = TypeVar("T")


class LayoutSearch:
    """Whatever the user has set is kept, and only the rest is chosen."""

    def __init__(self, settings: dict[str, Any], launched: int | None, stack: ExitStack) -> None:
        config = resolve(settings, launched)
        typed = config.layout.ranks
        config, offers = query_given_servers(config, settings, launched or typed or 1)
        self._config = config
        self._cores = len(usable_cores())
        self._launched = launched
        self._layout = config.layout
        self._capacities = [offer.capacity for offer in offers]
        self._ranks = [fixed] if (fixed := launched or typed) else _doublings(self._cores)
        whole = partition_envs(config.environment, config.agent, self._ranks[0], self._capacities)
        self._envs = ["server"] if offers or config.environment.python else ["server", "inline"]
        if "layout.envs" in settings:
            self._envs = [config.layout.envs]
        if offers:
            self._env_servers = use_given_servers(offers, whole)
        else:
            scratch = stack.enter_context(ipc_folder())
            one_group = EnvPartition(whole.count, whole.count, 1)
            served = with_sizes(updated(config, layout=LayoutConfig()), one_group, cores=1)
            self._env_servers = start_own_servers(served, None, scratch, scratch / "log", stack)
        self._agent = make_agent(config.agent.model_dump(), self._env_servers.description)
        self._devices = ["cpu"]
        self.absent = []
        for family in ("cuda", "opencl"):
            try:
                self._devices += [device.name for device in find_devices(family)]
            except DeviceError as absence:
                self.absent.append(str(absence))
        self._backend = cache(load_backend)
        self.primitives: list[dict[str, Any]] = []

    def links(self) -> list[dict[str, Any]]:
        runtimes = {name: getattr(self._backend(name), "runtime", None) for name in self._devices}
        return [{"device": name, **time_bus(x)} for name, x in runtimes.items() if x]

    def placements(self) -> Iterator[dict[str, Any]]:
        for ranks in self._ranks:
            try:
                sizes = partition_envs(
                    self._config.environment, self._config.agent, ranks, self._capacities
                )
            except RollcastError:
                continue
            yield from self._on(sizes)

    def _on(self, sizes: EnvPartition) -> Iterator[dict[str, Any]]:
        layout = self._layout
        ranks = sizes.ranks
        timer = StageTimer(self._config, self._agent, sizes)
        steps = {envs: self._step(timer, envs, ranks) for envs in self._envs}
        actors_on = self._choices(layout.inference)
        acting = {
            device: _tried(self._act, timer, device, ranks)
            for device in dict.fromkeys(["cpu", *actors_on])
        }
        for learning, replay, threads in self._learners(ranks):
            learned = _tried(self._learn, timer, learning, replay, threads, ranks)
            stores = dict.fromkeys(["cpu", learning] if self._agent.buffer_bytes() else ["cpu"])
            for envs, inference, storage, shape in product(
                steps, actors_on, stores, self._shapes(sizes)
            ):
                devices = zip(DEVICES, (inference, learning, replay, storage), strict=True)
                row: dict[str, Any] = {job: _shared(device, ranks) for job, device in devices}
                row |= {"envs": envs, "ranks": ranks, "actors": shape.actors, "threads": threads}
                match acting[inference], acting["cpu"], learned:
                    case Cost() as ours, Cost() as on_cpu, Cost() as cost:
                        seconds = round_seconds(shape, steps[envs].acting_on(ours, on_cpu), cost)
                        speed = sizes.count * shape.unroll / seconds
                        problem = why_unsupported("storage", storage)
                    case reasons:
                        speed = None
                        problem = next(x for x in reasons if isinstance(x, str))
                yield row | {"steps_per_second": speed, "cannot_run": problem}

    def _learners(self, ranks: int) -> Iterator[tuple[str, str, int]]:
        """Yield the learner's device, replay's, and the threads."""
        layout = self._layout
        agent = self._agent
        cores = max(1, self._cores // ranks)
        trees = (
            self._choices(layout.replay) if getattr(agent.config, "prioritized", False) else ["cpu"]
        )
        for learning, replay in product(self._choices(layout.learning), trees):
            heavy = (agent.heavy, True) if learning == "cpu" else (False,)
            for threads in sorted({choose_threads(layout, cores, as_if) for as_if in heavy}):
                yield learning, replay, threads

    def _shapes(self, sizes: EnvPartition) -> Iterator[Shape]:
        layout = self._layout
        agent = self._config.agent
        ranks = sizes.ranks
        cores = max(1, self._cores // ranks)
        groups = sizes.groups // ranks
        workers = choose_processes(layout, sizes, cores)[1]
        if self._capacities:
            workers = math.ceil(self._env_servers.workers / ranks)
        lag = layout.lag_for(agent)
        for actors in (
            [min(layout.actors, groups)] if layout.actors else _doublings(min(cores, groups))
        ):
            yield Shape(self._cores, ranks, groups, actors, workers, agent.unroll, lag > 0)

    def _step(self, timer: StageTimer, envs: str, ranks: int) -> Stepping:
        served = envs == "server"
        step, parts = timer.stepping(
            Address.parse(self._env_servers.servers[0]) if served else None
        )
        self._note(ranks, envs, parts if served else {"env step": parts["env step"]})
        return step

    def _choices(self, wanted: str) -> list[str]:
        return self._devices if wanted == "auto" else [choose_device(wanted, False)]

    def _act(self, timer: StageTimer, device: str, ranks: int) -> Cost:
        cost = timer.inference(self._backend(device, learns=False))
        self._note(ranks, device, {"inference": cost.seconds})
        return cost

    def _learn(self, timer: StageTimer, device: str, replay: str, threads: int, ranks: int) -> Cost:
        tree = None if replay == device else self._backend(replay)
        cost, stages, calls, floats = timer.learning(self._backend(device, threads=threads), tree)
        self._note(ranks, f"{device}, threads {threads}", {"learner": stages["learning"]})
        self._note(
            ranks, replay, {name: s for name, s in stages.items() if name.startswith("replay")}
        )
        if ranks == 1 or self._launched:  # a launcher's ranks are busy, and cost every layout alike
            return cost
        self._note(ranks, "mpi", {"all-reduce": (each := _all_reduce(ranks, floats))})
        return Cost(*(seconds + calls * each for seconds in cost))

    def _note(self, ranks: int, on: str, seconds: dict[str, float]) -> None:
        known = [(row["primitive"], row["on"], row["ranks"]) for row in self.primitives]
        self.primitives += [
            {"primitive": name, "on": on, "ranks": ranks, "ms": 1000 * s}
            for name, s in seconds.items()
            if (name, on, ranks) not in known
        ]


_all_reduce = cache(time_all_reduce)


def _shared(device: str, ranks: int) -> str:
    """Several ranks are given no GPU's number, so that they take the GPUs in turn."""
    return "cuda" if ranks > 1 and device.startswith("cuda") else device


def _doublings(most: int) -> list[int]:
    return sorted({most, *(1 << power for power in range(most.bit_length()))})


def _tried(measure: Callable[..., T], *arguments: Any) -> T | str:
    """Return the reason instead, if it cannot be done."""
    try:
        return measure(*arguments)
    except RollcastError as reason:
        return str(reason).partition(". ")[0]


def main(spec: dict[str, Any], parent: Channel) -> None:
    with ExitStack() as stack:
        search = LayoutSearch(spec["settings"], spec["launched"], stack)
        placements = best_first(list(search.placements()))
        found = {"primitives": search.primitives, "links": search.links(), "absent": search.absent}
    parent.send(found | {"placements": placements})


if __name__ == "__main__":
    run_child(main)
