"""The child process that times a job's parts on this machine, and forecasts every layout."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cache
from itertools import product
from typing import Any, TypeVar

from rollcast.accel.backend import DeviceError
from rollcast.accel.devices import choose_device, find_devices, load_backend
from rollcast.agents.bases.registry import make_agent
from rollcast.deploy.layout import (
    EnvPartition,
    LayoutConfig,
    assign_servers,
    choose_processes,
    choose_threads,
    partition_envs,
)
from rollcast.experiments.composer.forecast import Cost, LayoutSizes, StepCost, best_first
from rollcast.experiments.composer.link_timer import time_all_reduce, time_bus
from rollcast.experiments.composer.network_forecast import FarNodes, Forecast, Network, Update
from rollcast.experiments.composer.stage_timer import StageTimer
from rollcast.experiments.config.defaults import with_defaults
from rollcast.experiments.config.mappings import DEVICES, why_unsupported
from rollcast.experiments.config.resolve import resolve, with_sizes
from rollcast.experiments.training.env_servers import (
    query_given_servers,
    start_own_servers,
    use_given_servers,
)
from rollcast.experiments.training.frozen_teams import load_frozen_teams, with_frozen_teams
from rollcast.experiments.training.links import choose_route, traffic_of
from rollcast.experiments.training.teacher import load_teacher
from rollcast.learner.collective import SingleRank
from rollcast.proto.addresses import Address, ipc_folder
from rollcast.proto.connection import Connection
from rollcast.proto.network.speed import NEAR_S, LinkSpeed, measure_link
from rollcast.runtime.config import updated
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import Channel, run_child
from rollcast.runtime.machine import usable_cores

_time_all_reduce = cache(time_all_reduce)
T = TypeVar("T")


class LayoutSearch:
    """Times a job's parts and forecasts each layout. Keys that the user has set are kept fixed."""

    def __init__(
        self, settings: dict[str, Any], launched: int | None, far: FarNodes, stack: ExitStack
    ) -> None:
        """Prepare the search. `launched` is the number of ranks, if a launcher has started them."""
        config = resolve(settings, launched)
        if config.agent.searches:
            raise RollcastError(
                f"{config.agent.name} searches inline, with an actor for each core, so there is no "
                "layout to choose. Give it at least as many groups as cores."
            )
        fixed_ranks = launched or config.layout.ranks or (2 if far.counts else None)
        if far.counts and fixed_ranks == 1:
            raise RollcastError("--nodes must time an all-reduce. Give layout.ranks=2 or more.")
        config, given_servers = query_given_servers(
            config, settings, fixed_ranks or 1, SingleRank()
        )
        self._config = config
        self._layout = config.layout
        self._launched = launched
        self._far = far
        self._cores = len(usable_cores())
        self._capacities = [server.capacity for server in given_servers]
        self._rank_counts = [fixed_ranks] if fixed_ranks else _doublings(self._cores)
        if "layout.envs" in settings and config.layout.envs != "auto":
            self._env_modes = [config.layout.envs]
        elif given_servers or config.environment.python:
            self._env_modes = ["server"]
        else:
            self._env_modes = ["server", "inline"]

        if any(far) and not given_servers:
            raise RollcastError(
                "--round-trip-ms, --mbit and --nodes describe the way to env servers. Start one "
                "like those that you plan, here or anywhere, and give it in environment.servers."
            )
        partition = self._partition(self._rank_counts[0])
        self._servers = given_servers
        if given_servers:
            self._env_servers = use_given_servers(given_servers, partition)
        else:
            scratch = stack.enter_context(ipc_folder())
            one_group = EnvPartition(partition.count, partition.count, 1)
            served = with_sizes(updated(config, layout=LayoutConfig()), one_group, cores=1)
            self._env_servers = start_own_servers(served, None, scratch, scratch / "log", stack)
        description = self._env_servers.description
        self._config = with_defaults(config, settings, description).config
        self._config = with_frozen_teams(self._config, description)
        self._agent = make_agent(self._config.agent.model_dump(), description)
        load_frozen_teams(self._agent)
        load_teacher(self._agent)

        self._devices = ["cpu"]
        self.absent: list[str] = []
        """Why each device, or kind of device, is left out."""
        for family in ("cuda", "opencl"):
            try:
                found = find_devices(family)
                self._devices += [device.name for device in found if not device.problem]
                self.absent += [device.refusal for device in found if device.problem]
            except DeviceError as error:
                self.absent.append(str(error))
        self._backend = cache(load_backend)
        self._measured_link = self._measure_link()
        self.forecasts: list[tuple[dict[str, Any], Forecast]] = []
        """Each row of `placements` that has a speed, with the forecast that gave it."""
        self.primitives: list[dict[str, Any]] = []
        """A row for each part that has been timed."""

    def links(self) -> list[dict[str, Any]]:
        """Time the copies to each device that has its own memory."""
        runtimes = {name: getattr(self._backend(name), "runtime", None) for name in self._devices}
        return [
            {"device": name, **time_bus(runtime)} for name, runtime in runtimes.items() if runtime
        ]

    def placements(self) -> Iterator[dict[str, Any]]:
        """Yield a row for every layout, with its forecast speed or the reason it cannot run."""
        for ranks in self._rank_counts:
            try:
                partition = self._partition(ranks)
            except RollcastError:  # the environments do not divide among this many ranks
                continue
            yield from self._placements_for(partition)

    def network(self, placement: dict[str, Any]) -> dict[str, Any]:
        """Return a placement's network link, and its forecasts for other numbers of nodes."""
        forecast = next((x for row, x in self.forecasts if row is placement), None)
        if not (forecast and forecast.network):
            return {}
        found: dict[str, Any] = {"server_link": str(forecast.network.route)}
        if self._far.counts:
            found["nodes"] = list(map(forecast.for_nodes, self._far.counts))
            found["gives_way_at_nodes"] = forecast.limits()
        return found

    def _measure_link(self) -> LinkSpeed:
        if not self._servers:
            return LinkSpeed()
        first = self._servers[0]
        with closing(Connection(first.address)) as peer:
            return measure_link(peer, self._config.environment.patience_s, first.takes_probes)

    def _network(self, partition: EnvPartition, inference: str) -> Network | None:
        if not self._servers:
            return None
        speed = self._far.link_in_place_of(self._measured_link)
        servers = assign_servers(partition, self._capacities)
        pairs = len({(group % partition.ranks, server) for group, server in enumerate(servers)})
        traffic = traffic_of(self._agent, partition.count // pairs)
        traffic = traffic._replace(ranks=pairs // len(set(servers)))
        route = choose_route(self._layout, self._servers[0], speed, traffic, self._agent, inference)
        return Network(route, traffic._replace(envs=partition.group_size), len(set(servers)), pairs)

    def _partition(self, ranks: int) -> EnvPartition:
        return partition_envs(self._config.environment, self._config.agent, ranks, self._capacities)

    def _placements_for(self, partition: EnvPartition) -> Iterator[dict[str, Any]]:
        ranks = partition.ranks
        timer = StageTimer(self._config, self._agent, partition)
        step_costs = {envs: self._time_step(timer, envs, ranks) for envs in self._env_modes}
        inference_devices = self._device_choices(self._layout.inference)
        # Steps are timed with inference on the CPU, so its cost is needed to swap in another's.
        inference_costs = {
            device: _cost_or_reason(self._time_inference, timer, device, ranks)
            for device in dict.fromkeys(["cpu", *inference_devices])
        }
        for learning, replay, threads in self._learner_choices(ranks):
            update = _cost_or_reason(self._time_learning, timer, learning, replay, threads, ranks)
            storage_devices = ["cpu"]
            if learning != "cpu" and self._agent.buffer_bytes():
                storage_devices.append(learning)
            for envs, inference, storage, sizes in product(
                step_costs, inference_devices, storage_devices, self._size_choices(partition)
            ):
                devices = zip(DEVICES, (inference, learning, replay, storage), strict=True)
                row: dict[str, Any] = {job: _for_ranks(device, ranks) for job, device in devices}
                row |= {"envs": envs, "ranks": ranks, "actors": sizes.actors, "threads": threads}
                speed: float | None
                match inference_costs[inference], inference_costs["cpu"], update:
                    case Cost() as on_device, Cost() as on_cpu, Update() as timed:
                        step = step_costs[envs].with_inference(on_device, on_cpu)
                        forecast = Forecast(sizes, step, timed, self._network(partition, inference))
                        self.forecasts.append((row, forecast))
                        speed = partition.count * sizes.unroll / forecast.seconds()
                        problem = why_unsupported("storage", storage)
                    case results:
                        speed = None
                        problem = next(result for result in results if isinstance(result, str))
                row |= {"steps_per_second": speed, "cannot_run": problem}
                yield row

    def _device_choices(self, wanted: str) -> list[str]:
        return self._devices if wanted == "auto" else [choose_device(wanted, False)]

    def _learner_choices(self, ranks: int) -> Iterator[tuple[str, str, int]]:
        """Yield each combination of the learner's device, replay's device and a thread count."""
        layout = self._layout
        cores = max(1, self._cores // ranks)
        has_sum_tree = getattr(self._agent.config, "prioritized", False)
        replay_devices = self._device_choices(layout.replay) if has_sum_tree else ["cpu"]
        for learning, replay in product(self._device_choices(layout.learning), replay_devices):
            # On the CPU, also try as many threads as a heavy agent would get.
            heaviness = (self._agent.heavy, True) if learning == "cpu" else (False,)
            for threads in sorted({choose_threads(layout, cores, heavy) for heavy in heaviness}):
                yield learning, replay, threads

    def _size_choices(self, partition: EnvPartition) -> Iterator[LayoutSizes]:
        """Yield the sizes for each number of actors that is worth trying."""
        layout = self._layout
        ranks = partition.ranks
        cores = max(1, self._cores // ranks)
        groups = partition.groups // ranks
        workers = choose_processes(layout, partition, cores)[1]
        if self._capacities:
            workers = math.ceil(self._env_servers.workers / ranks)
        unroll = self._config.agent.unroll
        overlapped = layout.lag_for(self._config.agent) > 0
        if layout.actors:
            actor_counts = [min(layout.actors, groups)]
        else:
            actor_counts = _doublings(min(cores, groups))
        for actors in actor_counts:
            yield LayoutSizes(self._cores, ranks, groups, actors, workers, unroll, overlapped)

    def _time_step(self, timer: StageTimer, envs: str, ranks: int) -> StepCost:
        server = Address.parse(self._env_servers.servers[0]) if envs == "server" else None
        timing = timer.time_step(server)
        self._record("env step", envs, ranks, timing.env_seconds)
        if server:
            self._record("wire", envs, ranks, timing.wire_seconds)
        cost = timing.cost
        if self._measured_link.round_trip_s > NEAR_S or self._measured_link.is_narrow:
            # The forecast adds the link's time, so take out what this one cost.
            near_s = min(cost.total.seconds, cost.actor_seconds + cost.worker_seconds)
            return cost._replace(total=cost.total._replace(seconds=near_s))
        return cost

    def _time_inference(self, timer: StageTimer, device: str, ranks: int) -> Cost:
        cost = timer.time_inference(self._backend(device, learns=False))
        self._record("inference", device, ranks, cost.seconds)
        return cost

    def _time_learning(
        self, timer: StageTimer, device: str, replay: str, threads: int, ranks: int
    ) -> Update:
        replay_backend = None if replay == device else self._backend(replay)
        timing = timer.time_learning(self._backend(device, threads=threads), replay_backend)
        stages = timing.stage_seconds
        self._record("learner", f"{device}, threads {threads}", ranks, stages["learning"])
        for stage, seconds in stages.items():
            if stage.startswith("replay"):
                self._record(stage, replay, ranks, seconds)
        # A launcher's ranks are busy waiting, and their all-reduce costs every layout the same.
        if ranks == 1 or self._launched:
            return Update(timing.cost)
        each_s = _time_all_reduce(ranks, timing.all_reduce_floats)
        self._record("all-reduce", "mpi", ranks, each_s)
        return Update(timing.cost, timing.all_reduces * each_s / math.log2(ranks))

    def _record(self, part: str, on: str, ranks: int, seconds: float) -> None:
        """Add a row to `primitives`, unless this part has been timed there before."""
        known = [(row["primitive"], row["on"], row["ranks"]) for row in self.primitives]
        if (part, on, ranks) not in known:
            row = {"primitive": part, "on": on, "ranks": ranks, "ms": 1000 * seconds}
            self.primitives.append(row)


def _for_ranks(device: str, ranks: int) -> str:
    """Drop a GPU's number if there are several ranks, so that they spread over the GPUs."""
    return "cuda" if ranks > 1 and device.startswith("cuda") else device


def _doublings(limit: int) -> list[int]:
    """Return 1, 2, 4 and so on up to `limit`, and `limit` itself."""
    return sorted({limit, *(1 << power for power in range(limit.bit_length()))})


def _cost_or_reason(measure: Callable[..., T], *arguments: Any) -> T | str:
    """Return the cost that `measure` finds or, if it fails, the first sentence of its error."""
    try:
        return measure(*arguments)
    except RollcastError as error:
        return str(error).partition(". ")[0]


def main(spec: dict[str, Any], parent: Channel) -> None:
    with ExitStack() as stack:
        search = LayoutSearch(spec["settings"], spec["launched"], FarNodes(*spec["far"]), stack)
        placements = best_first(list(search.placements()))
        found = {"primitives": search.primitives, "links": search.links(), "absent": search.absent}
    parent.send(found | {"placements": placements} | search.network(placements[0]))


if __name__ == "__main__":
    run_child(main)
