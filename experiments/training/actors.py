"""Starts a rank's actors, and builds the feed through which their rollouts arrive."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial

from rollcast.accel.pytorch.device import TorchDevice
from rollcast.actors.job import Job, RolloutRoute, agent_code
from rollcast.agents.bases.registry import user_modules
from rollcast.agents.common.interface import Agent, NamedArrays
from rollcast.deploy.local import LocalServer, ProcessSupervisor
from rollcast.deploy.network.routes import Route
from rollcast.deploy.placement import Placement
from rollcast.deploy.thread_supervisor import ThreadSupervisor
from rollcast.envserver.config import MAX_STEP_TIMEOUT_S
from rollcast.envserver.local.tasks import match_task_sets
from rollcast.experiments.config.schema import Config
from rollcast.experiments.training.addresses import RankEndpoint
from rollcast.experiments.training.continuation import Continuation
from rollcast.experiments.training.env_servers import EnvServers, Hold
from rollcast.learner.collective import World, on_all_ranks
from rollcast.learner.credits import Ledger
from rollcast.learner.dispatcher import Dispatcher
from rollcast.learner.feed import Feed, Supervisor
from rollcast.learner.membership.join_handler import JoinHandler
from rollcast.learner.membership.outages import Outages
from rollcast.proto.addresses import Address
from rollcast.runtime.config import updated
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import START_UP_S
from rollcast.runtime.stopwatch import Stopwatch

_SERVER_WAIT_S = 5.0
"""How long an actor waits for a server, before it leaves the waiting to its rank."""
_OUTAGE_S = 60.0
"""The default wait for a lost server. A link that is back by then leaves the run exact."""
_STAND_IN_S = 1.0
"""The round trip assumed for a rank's own actors, where an actor on the server is preferred."""


def prepare_actors(config: Config, processes: ProcessSupervisor, world: World) -> None:
    """Start the actors' processes early, so that they load while the rank sets up."""
    if config.executor.type != "debug":
        on_all_ranks(world, lambda: processes.prepare(config.actors_of(world.rank)))


def start_actors(
    config: Config,
    rank: int,
    address: Address,
    envs: EnvServers,
    placement: Placement,
    processes: ProcessSupervisor,
    actor_binds: dict[int, list[Address]],
    stack: ExitStack,
) -> Supervisor:
    """Start actors that join the rank at `address`, and that live until `stack` closes."""
    spec = {
        "rank": str(address),
        "recipe": None if envs.servers else asdict(config.environment.recipe),
        "trusted": list(user_modules(config.agent.model_dump()).values()),
        "device": placement.inference,
        "bitstream": placement.bitstream,
        "actor_binds": {actor: list(map(str, binds)) for actor, binds in actor_binds.items()},
    }
    if config.executor.type == "debug":
        return stack.enter_context(closing(ThreadSupervisor(spec)))
    processes.start(config.actors_of(rank), spec, envs.own)
    stack.callback(processes.close)  # before their servers
    return processes


def make_feed(
    config: Config,
    agent: Agent,
    rank: int,
    endpoint: RankEndpoint,
    envs: EnvServers,
    actor_binds: dict[int, list[Address]],
    hold: Hold,
    supervisor: Supervisor,
    start_steps: int,
    continuation: Continuation,
    stopwatch: Stopwatch,
    routes: Sequence[Route],
    rollouts: RolloutRoute,
    device: TorchDevice | None,
) -> Feed:
    """Build the feed that gives this rank's actors credits, and gathers their rollouts.

    `device` receives them, if they are shared.
    """
    environment = config.environment
    partition = config.partition
    groups = partition.groups_of(rank)
    servers_for_guests = envs.servers
    if isinstance(envs.own, LocalServer):
        servers_for_guests = [str(envs.own.addresses[-1].from_outside)] * partition.groups
    is_recorded = rollouts == "host" and agent.recorded_acting() is not None
    job = _actor_job(config, envs, hold.run_id, is_recorded)
    narrow_servers = [x.server for x in routes if x.speed.is_narrow]
    job = updated(job, narrow_servers=narrow_servers, rollouts=rollouts)
    addresses = {
        actor: [str(bind.from_outside) for bind in binds] for actor, binds in actor_binds.items()
    }
    join_handler = JoinHandler(job, servers_for_guests, endpoint.other_ranks, addresses)
    runs_free = config.agent.lag_bound is not None
    # Epochs key the random streams, so beginning at the step count never repeats a stream.
    ledger = Ledger(
        groups,
        config.layout.lag_for(config.agent),
        runs_free,
        epoch=start_steps,
        recovery_steps=environment.recovery_steps,
        positions=continuation.positions,
        rounds=len(continuation.older_weights),
    )
    ledger.unknown = continuation.unknown
    wait_s = environment.connect_timeout_s or _OUTAGE_S
    outages = Outages(
        servers={group: envs.servers[group] for group in groups if envs.servers},
        last_heard=hold.last_heard,
        timeout_s=environment.step_timeout_s if envs.own else max(wait_s, environment.patience_s),
        are_restarted=envs.own is not None,
        wait_s=wait_s,
    )
    # Rank r numbers its actors r, r + ranks, and so on, so numbers are unique in the run.
    guest_numbers = itertools.count(max(supervisor.tokens) + partition.ranks, partition.ranks)
    recording = partial(_recording, agent) if is_recorded else dict
    round_trips = {x.server: _STAND_IN_S if x.acts_there else x.speed.round_trip_s for x in routes}
    dispatcher = Dispatcher(ledger, outages, join_handler, guest_numbers, recording, round_trips)
    return Feed(dispatcher, endpoint.listener, supervisor, stopwatch, device)


def _recording(agent: Agent) -> NamedArrays:
    if (arrays := agent.recorded_acting()) is None:
        raise RollcastError(
            "With the settings that a callback gave it, the agent's acting cannot be compiled. "
            "Start the run with those settings, or with agent.fused=false."
        )
    return arrays


def _actor_job(config: Config, envs: EnvServers, run_id: str, is_recorded: bool) -> Job:
    environment = config.environment
    is_debug = config.executor.type == "debug"  # a pause at a breakpoint is not a hang
    step_timeout_s = MAX_STEP_TIMEOUT_S if is_debug else environment.step_timeout_s
    connect_timeout_s = min(_SERVER_WAIT_S, environment.patience_s)
    if not envs.servers:  # a guest waits for an actor, which may be starting or in a step
        connect_timeout_s = step_timeout_s + START_UP_S
    return Job(
        run=run_id,
        seed=config.seed,
        agent=config.agent.model_dump(),
        description=envs.description.to_data(),
        count=config.partition.count,
        group_size=config.partition.group_size,
        servers=envs.servers,
        connect_timeout_s=connect_timeout_s,
        step_timeout_s=step_timeout_s,
        is_recorded=is_recorded,
        searches=config.agent.searches,
        code={} if is_recorded else agent_code(config.agent.model_dump()),
        recovery_steps=environment.recovery_steps,
        tracing=config.trace,
        tasks=match_task_sets(config.training.tasks, envs.description.task_sets),
        server_log=str(envs.own.log) if envs.own else "",
    )
