"""The `layout` section, and the arithmetic that divides a run among ranks, servers and cores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, PositiveInt, field_validator

from rollcast.accel.devices import DeviceName
from rollcast.agents.common.interface import AgentConfig
from rollcast.envserver.config import EnvironmentConfig
from rollcast.proto.addresses import Address
from rollcast.runtime.config import FilePath, Section, Trait
from rollcast.runtime.errors import RollcastError

DEFAULT_COUNT = 8
_DEFAULT_MAX_GROUP = 4
_MAX_SCALAR_GROUP = 32
"""The largest group to step one by one. Beyond it, messaging a second worker is quicker."""
_MAX_DEFAULT_THREADS = 16
_MAX_GROUPS_PER_RANK = 1 << 14
_MAX_ROUND_STEPS = 1 << 28
_PLENTY_OF_SERVERS = 4
"""The number of servers with which a rank loses little speed when one of them fails."""


class LayoutConfig(Section):
    """How a run is spread over processes and devices.

    A size left as None is chosen when the run starts, and recorded in its `config.yaml`.
    """

    ranks: Annotated[PositiveInt | None, Trait.AFFECTS_SIZES] = None
    actors: Annotated[PositiveInt | None, Trait.AUTO_SIZED, Trait.MAY_CHANGE_ON_RESUME] = None
    """The actors that each rank starts."""
    workers: Annotated[PositiveInt | None, Trait.AUTO_SIZED, Trait.MAY_CHANGE_ON_RESUME] = None
    """The workers of the env server that each rank starts, when no servers are given."""
    threads: Annotated[PositiveInt | None, Trait.AUTO_SIZED, Trait.MAY_CHANGE_ON_RESUME] = Field(
        default=None, le=1024
    )
    """The threads that each rank learns on."""
    lag: Literal[0, 1] = 1
    bind: str | None = None
    """Where the run also listens, for actors and viewers on other machines."""
    envs: Annotated[Literal["auto", "server", "inline"], Trait.AFFECTS_SIZES] = "auto"
    """Where environments are stepped. `auto` keeps cheap ones in the actors."""
    acts_at: Annotated[Literal["auto", "learner", "server"], Trait.MAY_CHANGE_ON_RESUME] = "auto"
    """Where inference runs for given env servers. `auto` chooses by each server's link."""
    inference: Annotated[DeviceName, Trait.MAY_CHANGE_IN_TEST] = "auto"
    learning: DeviceName = "auto"
    replay: DeviceName = "auto"
    """The device of prioritised replay's sum tree. Steps are always in the host's memory."""
    rollouts: Annotated[Literal["auto", "host", "device"], Trait.MAY_CHANGE_ON_RESUME] = "auto"
    """Where a torch simulator's rollouts are stored. `auto` keeps those of a GPU on that GPU."""
    bitstream: Annotated[FilePath | None, Trait.MAY_CHANGE_IN_TEST] = None
    """A prebuilt OpenCL binary that runs the policy."""
    mapping: Annotated[str | None, Trait.NOT_REPEATED] = None
    """`auto`, or a file of layout settings. Typed overrides take priority over it."""

    @field_validator("bind")
    @classmethod
    def _is_tcp(cls, text: str | None) -> str | None:
        if text is not None and Address.parse(text).path:
            raise ValueError("input should be HOST:PORT, such as *:5600")
        return text

    def lag_for(self, agent: AgentConfig) -> int:
        """Return the lag to run with: the agent's own bound if it runs free, or else `lag`."""
        return self.lag if agent.lag_bound is None else agent.lag_bound


@dataclass(frozen=True)
class EnvPartition:
    """How a run's `count` environments are divided into groups, and the groups among ranks."""

    count: int
    group_size: int
    ranks: int

    @property
    def groups(self) -> int:
        return self.count // self.group_size

    def groups_of(self, rank: int) -> range:
        return range(rank, self.groups, self.ranks)

    def envs_of(self, rank: int) -> list[int]:
        size = self.group_size
        return [group * size + env for group in self.groups_of(rank) for env in range(size)]


def partition_envs(
    environment: EnvironmentConfig,
    agent: AgentConfig,
    ranks: int,
    capacities: Sequence[int] = (),
    batch: int = 0,
) -> EnvPartition:
    """Split a run into equal groups, an equal number to each rank, that fit in the servers.

    `batch` is a batched simulator's size. If the sizes do not divide, the error suggests some that
    do.
    """
    per_rank = batch or agent.envs_per_rank or 0
    count = environment.count or sum(capacities) or per_rank * ranks or DEFAULT_COUNT
    size = environment.group_size
    max_size = environment.max_group_size or batch or _DEFAULT_MAX_GROUP
    if environment.vectorize == "scalar":
        max_size = min(max_size, _MAX_SCALAR_GROUP)
    causes = []
    fixes = []

    def fitting_size(count: int, size: int | None) -> int | None:
        """Return the largest group size that divides and fits. If given, only `size` is tried."""
        options = [size] if size else range(min(count, max_size), 0, -1)
        for option in options:
            room = sum(c - c % option for c in capacities) if capacities else count
            if count % (option * ranks) == 0 and count <= room:
                return option
        return None

    found = fitting_size(count, size)
    if not found:
        groups = f" in groups of {size}" if size else ""
        offered = (
            f", on servers that offer {' + '.join(map(str, capacities))}" if capacities else ""
        )
        causes.append(
            f"{count} environments{groups} cannot be divided among {_ranks(ranks)}{offered}."
        )
        if 0 < sum(capacities) < ranks:
            raise RollcastError(
                f"{causes[0]} Start a server with --envs {ranks} or more, or use fewer ranks."
            )
        workable = math.ceil(count / ranks) * ranks
        if capacities:
            workable = min(workable, sum(capacities) // ranks * ranks)
        if workable != count:
            fixes.append(f"environment.count={workable}")
        if not fitting_size(workable, size):
            fixes.append(f"environment.group_size={fitting_size(workable, None)}")
    minibatch = agent.minibatch
    least = agent.smallest_share
    if minibatch and (minibatch % ranks or minibatch < least * ranks):
        whole = f", each with whole sequences of {least} steps" if least > 1 else ""
        causes.append(f"A minibatch of {minibatch} cannot be divided among {_ranks(ranks)}{whole}.")
        fixes.append(f"agent.minibatch={max(least, math.ceil(minibatch / ranks)) * ranks}")
    if causes or not found:
        raise RollcastError(f"{' '.join(causes)} This works: {' '.join(fixes)}")
    partition = EnvPartition(count, found, ranks)
    _check_limits(partition, agent.unroll)
    return partition


def _check_limits(partition: EnvPartition, unroll: int) -> None:
    if (groups := partition.groups // partition.ranks) > _MAX_GROUPS_PER_RANK:
        raise RollcastError(
            f"Each rank would have {groups:,} groups, and the limit is {_MAX_GROUPS_PER_RANK:,}. "
            "Lower environment.count, or raise environment.group_size."
        )
    if (steps := partition.count * unroll) > _MAX_ROUND_STEPS:
        raise RollcastError(
            f"A round would have {steps:,} steps, and the limit is {_MAX_ROUND_STEPS:,}. Lower "
            "agent.unroll or environment.count."
        )


def _ranks(ranks: int) -> str:
    return "1 rank" if ranks == 1 else f"{ranks} ranks"


def assign_servers(partition: EnvPartition, capacities: Sequence[int]) -> list[int]:
    """Return each group's server, filling the servers in proportion to their capacities.

    Each rank's groups are spread over the servers. If there are plenty, a rank has whole servers,
    since each pair of a rank and a server costs a link, a hold and perhaps a resident.
    """
    room = [capacity // partition.group_size for capacity in capacities]
    # Each place for a group, with how full its server would be once that place was taken.
    places = [((n + 1) / total, server) for server, total in enumerate(room) for n in range(total)]
    servers = sorted(server for _, server in sorted(places)[: partition.groups])
    ranks = partition.ranks
    # Neighbours in the list may fail together, so they go to different ranks.
    by_rank = sorted(servers, key=lambda server: server % ranks)
    each = partition.groups // ranks
    shares = [by_rank[rank * each : (rank + 1) * each] for rank in range(ranks)]
    if all(len(set(share)) >= _PLENTY_OF_SERVERS for share in shares):
        return [shares[group % ranks][group // ranks] for group in range(partition.groups)]
    return servers


def cores_per_rank(affinities: Sequence[tuple[str, Sequence[int]]]) -> int:
    """Return the fewest cores that a rank has to itself, given each one's host and cores."""
    shares = []
    for host, cores in affinities:
        sharing = sum(
            host == other_host and not set(cores).isdisjoint(other_cores)
            for other_host, other_cores in affinities
        )
        shares.append(len(cores) // sharing)
    return max(1, min(shares))


def choose_processes(layout: LayoutConfig, partition: EnvPartition, cores: int) -> tuple[int, int]:
    """Return how many actors and server workers each rank has. Neither changes the weights."""
    groups = partition.groups // partition.ranks
    # At least two, since a single actor leaves one worker idle while it acts for another.
    served_actors = max(min(2, cores), cores // 4)
    actors = layout.actors or (cores if layout.envs == "inline" else served_actors)
    return min(actors, groups), min(layout.workers or cores, groups)


def choose_threads(layout: LayoutConfig, cores: int, uses_threads: bool) -> int:
    """Return the learner's thread count, given `Agent.uses_threads`."""
    return layout.threads or (min(cores, _MAX_DEFAULT_THREADS) if uses_threads else 1)
