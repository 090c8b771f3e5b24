"""From what the user typed to a run that is known to work: its folder, servers and settings."""

import secrets
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from rollcast.agents.interface import Agent
from rollcast.agents.registry import make_agent
from rollcast.deploy import layout as sizing
from rollcast.deploy.local import local_server
from rollcast.envserver.client import Offer, holding, survey
from rollcast.experiments.config import Config
from rollcast.experiments.overrides import Settings
from rollcast.experiments.presets import compose
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.collective import World, from_first, together
from rollcast.runtime.config import Section
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.machine import available_memory, usable_cores

S = TypeVar("S", bound=Section)

_SERVERS_OWN = tuple(
    f"environment.{key}" for key in ("kwargs", "wrappers", "max_episode_steps", "vectorize")
)


@dataclass(frozen=True)
class Plan:
    run: str
    """The name that servers know the run by."""
    config: Config
    """With everything that was left open filled in."""
    sizes: sizing.Sizes
    agent: Agent
    folder: RunFolder
    servers: list[str]
    """Where each of this rank's groups is, by its number in the run. Empty when inline."""
    workers: int
    """In the whole run."""


def make_plan(settings: Settings, world: World, scratch: Path, stack: ExitStack) -> Plan:
    """Every rank raises the same error or none. `stack` holds the servers until the run ends."""
    config, offers = together(world, lambda: _compose_for_servers(settings, world.size))
    environment, capacities = config.environment, [offer.capacity for offer in offers]
    sizes = together(
        world, lambda: sizing.divide(environment, config.agent, world.size, capacities)
    )
    affinities = world.share((socket.gethostname(), usable_cores()))
    cores = sizing.cores_per_rank(affinities)
    neighbours = sum(host == socket.gethostname() for host, _ in affinities)
    actors, workers = sizing.choose_processes(config.layout, sizes, cores)

    run = from_first(world, lambda: secrets.token_hex(8))
    folder = RunFolder(Path(from_first(world, lambda: str(RunFolder.create(config).path))))
    if world.rank == 0 and config.run_dir is None:
        stack.callback(folder.discard_if_blank)

    log = together(world, lambda: folder.log_of(f"envserver-{world.rank}"))
    if offers:
        servers = [str(offers[seat].address) for seat in sizing.seat_groups(sizes, capacities)]
        all_workers = sum(offer.workers for offer in offers)
    else:
        capacity = sizes.count // world.size
        offers = together(
            world, lambda: _own_server(config, capacity, workers, scratch, log, stack)
        )
        servers, all_workers = [str(offers[0].address)] * sizes.groups, workers * world.size
    if config.layout.envs == "inline":
        servers, all_workers = [], 0
    else:
        held = [] if environment.servers and world.rank else [offer.address for offer in offers]
        hold = holding(held, run, environment.connect_timeout_s)  # rank 0 holds shared servers
        together(world, lambda: stack.enter_context(hold))

    settled = _with(
        config.agent, schedule_steps=config.agent.schedule_steps or config.training.steps
    )
    agent = together(world, lambda: make_agent(settled.model_dump(), offers[0].description))
    together(world, lambda: sizing.check_memory(agent, neighbours / world.size, available_memory()))
    threads = sizing.choose_threads(config.layout, cores, agent.heavy)
    config = _with(
        config,
        agent=settled,
        environment=_with(environment, count=sizes.count, group_size=sizes.group_size),
        layout=_with(
            config.layout, ranks=world.size, actors=actors, workers=workers, threads=threads
        ),
    )
    return Plan(run, config, sizes, agent, folder, servers, all_workers)


def _compose_for_servers(settings: Settings, ranks: int) -> tuple[Config, list[Offer]]:
    config = compose(settings)
    if config.layout.ranks not in (None, ranks):
        raise RollcastError(
            f"layout.ranks is {config.layout.ranks}, but the launcher started {ranks}. "
            "Leave layout.ranks out."
        )
    if not config.environment.servers:
        return config, []
    if config.layout.envs == "inline":
        raise RollcastError(
            "layout.envs=inline makes environments in the actors, and environment.servers says "
            "that they are elsewhere. Leave one of the two out."
        )
    for key in settings:
        if key.startswith(_SERVERS_OWN):
            raise RollcastError(
                f"{key} cannot reach environment.servers, which make their own environments. "
                "Give it to `envserver` instead."
            )
    offers = survey(config.environment.addresses, config.environment.connect_timeout_s)
    served = offers[0].description
    config = compose(settings, served.name)
    # A test makes the environment that is recorded, so record one only if it is what is served.
    plain = served.name == config.environment.id and not served.customized
    recipe: dict[str, Any] = {"id": served.name if plain else None, "kwargs": {}, "wrappers": []}
    return _with(config, environment=_with(config.environment, **recipe)), offers


def _own_server(
    config: Config, capacity: int, workers: int, scratch: Path, log: Path, stack: ExitStack
) -> list[Offer]:
    """For an inline run it only describes the environment, which thus stays out of the rank."""
    environment, inline = config.environment, config.layout.envs == "inline"
    timeout_s = environment.step_timeout_s
    server = local_server(
        environment.recipe, capacity, 1 if inline else workers, scratch, log, timeout_s
    )
    with ExitStack() as briefly:
        return survey([(briefly if inline else stack).enter_context(server)], timeout_s)


def _with(section: S, **changes: Any) -> S:
    return section.model_copy(update=changes)


def announce(plan: Plan) -> str:
    """Return what a run says as it starts."""
    config, sizes, described = plan.config, plan.sizes, plan.agent.description
    layout, agent = config.layout, config.agent
    batch = sizes.count * agent.unroll
    if not plan.servers:
        where = "inline in the actors"
    else:
        given = ", ".join(config.environment.servers)
        where = f"on {_some(plan.workers, 'worker')} {f'at {given}' if given else 'started here'}"
    rows = {
        "environment": str(described),
        "environments": f"{sizes.count} in {_some(sizes.groups, 'group')} of {sizes.group_size}, "
        f"{'native' if described.native else 'scalar'}, {where}",
        "agent": f"{agent.name}, seed {config.seed}",
        "batch": f"{batch:,} steps a round ({sizes.count} x {agent.unroll}), "
        f"minibatch {agent.minibatch or batch:,}",
        "ranks": f"{sizes.ranks}, with {_some(layout.actors, 'actor')} and "
        f"{_some(layout.threads, 'thread')} each",
        "lag": str(layout.lag) if agent.lag_bound is None else f"free, up to {agent.lag_bound}",
        "devices": "inference cpu, learning cpu",
        "run folder": str(plan.folder.path),
    }
    lines = [f"{name:<13}{text}" for name, text in rows.items()]
    if sizes.groups < plan.workers:
        lines.append("Some workers will be idle. A smaller environment.group_size would use them.")
    return "\n".join(lines)


def _some(count: int | None, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
