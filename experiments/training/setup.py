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
from rollcast.deploy.placement import Placement, place
from rollcast.envserver.client.servers import ServerInfo, query_servers
from rollcast.envserver.local.tasks import matching
from rollcast.experiments.config.algo_specs import check_dimensions, is_pearls
from rollcast.experiments.config.files import SERVERS_OWN
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.config.resolve import configure
from rollcast.experiments.config.schema import Config
from rollcast.experiments.evaluation.validation import check_validation
from rollcast.experiments.run_folder import RunFolder
from rollcast.experiments.training.env_servers import EnvServers, given_servers, own_server
from rollcast.learner.checkpoints import Checkpoint, list_checkpoints
from rollcast.learner.collective import CollectiveError, World, on_all_ranks, on_rank_zero
from rollcast.learner.counters import RunCounters
from rollcast.learner.restore import check_fits
from rollcast.proto.addresses import Address
from rollcast.proto.description import Description
from rollcast.proto.keys import key_path, make_key
from rollcast.proto.sockets import key_to_listen
from rollcast.runtime.config import Section
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.machine import available_memory, under_slurm, usable_cores

S = TypeVar("S", bound=Section)


@dataclass(frozen=True)
class Plan:
    run: str
    """The name that servers know the run by."""
    config: Config
    """With everything that was left open filled in."""
    sizes: sizing.EnvPartition
    agent: Agent
    placement: Placement
    folder: RunFolder
    env_servers: EnvServers
    last_heard: dict[str, float]
    """When each server last answered."""
    bind: Address | None
    resumed: Checkpoint | None
    init_from: Checkpoint | None
    counters: RunCounters
    cores: int
    """That each rank has to itself."""

    @property
    def lag(self) -> int:
        return self.config.layout.lag_for(self.config.agent)

    @property
    def shape(self) -> dict[str, Any]:
        """What a profile's advice starts from. Counts are for each rank, but `busy_workers`."""
        network = getattr(self.agent, "acting_network", None)
        agent = self.config.agent
        minibatch = agent.minibatch or self.sizes.count * agent.unroll
        counts = {"ranks", "actors", "workers", "threads", "envs"}
        return {
            **self.config.layout.model_dump(include=counts),
            **self.placement._asdict(),
            "lag": self.lag,
            "cores": self.cores,
            "heavy": self.agent.heavy,
            "products": (network.size if network else 0) * minibatch // self.sizes.ranks,
            "groups": self.sizes.groups // self.sizes.ranks,
            "group_size": self.sizes.group_size,
            "given_servers": bool(self.config.environment.servers),
            "busy_workers": min(self.env_servers.workers, self.sizes.groups),
        }


def make_plan(settings: Settings, world: World, scratch: Path, stack: ExitStack) -> Plan:
    """Every rank raises the same error or none. `stack` holds the servers until the run ends."""
    config, offers = on_all_ranks(world, lambda: compose_for_servers(settings, world.size))
    bind = on_all_ranks(world, lambda: _where_to_listen(config))
    environment = config.environment
    capacities = [offer.capacity for offer in offers]
    sizes = on_all_ranks(
        world, lambda: sizing.partition_envs(environment, config.agent, world.size, capacities)
    )
    affinities = world.share((socket.gethostname(), usable_cores()))
    cores = sizing.cores_per_rank(affinities)
    neighbours = [rank for rank, (host, _) in enumerate(affinities) if host == socket.gethostname()]
    actors, workers = sizing.choose_processes(config.layout, sizes, cores)
    config = _with(
        config,
        agent=_with(
            config.agent, schedule_steps=config.agent.schedule_steps or config.training.steps
        ),
        environment=_with(environment, count=sizes.count, group_size=sizes.group_size),
        layout=_with(config.layout, ranks=world.size, actors=actors, workers=workers),
    )

    folder = _take_folder(config, world, stack)
    resumed, init_from = on_all_ranks(world, lambda: _checkpoints(config, folder))
    if len(set(world.share(resumed and resumed.counters.steps))) > 1:
        raise CollectiveError(
            f"The ranks see different checkpoints in {folder.path}. Use a shared run_dir."
        )

    log = on_all_ranks(world, lambda: folder.log_of(f"envserver-{world.rank}"))
    if offers:
        env_servers = given_servers(offers, sizes)
    else:
        env_servers = on_all_ranks(
            world, lambda: own_server(config, sizes, bind, scratch, log, stack)
        )
    run = on_rank_zero(world, lambda: secrets.token_hex(8))
    groups = sizes.groups_of(world.rank)
    last_heard = on_all_ranks(
        world, lambda: env_servers.hold(groups, run, environment.patience_s, stack)
    )

    agent = on_all_ranks(
        world, lambda: make_agent(config.agent.model_dump(), env_servers.description)
    )
    on_all_ranks(world, lambda: _check_against(agent.description, config, settings))
    share = len(neighbours) / world.size
    on_all_ranks(world, lambda: sizing.check_memory(agent, share, available_memory()))
    if source := resumed or init_from:
        on_all_ranks(world, lambda: check_fits(source, agent.description))
    threads = sizing.choose_threads(config.layout, cores, agent.heavy)
    return Plan(
        run=run,
        config=_with(config, layout=_with(config.layout, threads=threads)),
        sizes=sizes,
        agent=agent,
        placement=on_all_ranks(
            world, lambda: place(config.layout, agent, neighbours.index(world.rank))
        ),
        folder=folder,
        env_servers=env_servers,
        last_heard=last_heard,
        bind=bind,
        resumed=resumed,
        init_from=init_from,
        counters=resumed.counters if resumed else RunCounters(),
        cores=cores,
    )


def _check_against(description: Description, config: Config, settings: Settings) -> None:
    """Now, rather than when training is over."""
    check_validation(config)
    for section in (config.training, config.training.validation, config.testing):
        matching(section.tasks, description.task_sets)
    if is_pearls(spec := str(settings.get("algo_spec"))):
        check_dimensions(spec, description)


def _take_folder(config: Config, world: World, stack: ExitStack) -> RunFolder:
    folder = RunFolder(Path(on_rank_zero(world, lambda: str(RunFolder.create(config).path))))
    if world.rank == 0 and config.run_dir is None:
        stack.callback(folder.discard_if_blank)
    on_rank_zero(world, lambda: stack.enter_context(folder.locked()))
    on_rank_zero(world, lambda: folder.note_failure(None))
    return folder


def _where_to_listen(config: Config) -> Address | None:
    """Under Slurm the user is on another node, and the home folder is shared."""
    if config.layout.bind:
        key_to_listen(bind := Address.parse(config.layout.bind))
        return bind
    if under_slurm():
        make_key(key_path())
        return Address("*")
    return None


def _checkpoints(config: Config, folder: RunFolder) -> tuple[Checkpoint | None, Checkpoint | None]:
    """Return the one to continue from, or else the one to take weights from."""
    if list_checkpoints(folder.checkpoints):
        return folder.last_checkpoint(), None
    source = RunFolder.find_one(config.init_from) if config.init_from else None
    return None, source.last_checkpoint() if source else None


def compose_for_servers(settings: Settings, ranks: int) -> tuple[Config, list[ServerInfo]]:
    config = configure(settings, ranks)
    if config.num_replicas > 1 or config.executor.type == "noop":
        raise RollcastError("A launcher's ranks train one run. Use `rollcast train` for this.")
    if config.environment.python and config.layout.envs == "inline":
        raise RollcastError("environment.python needs servers. Leave layout.envs=inline out.")
    if config.executor.type == "debug":
        config = _in_one_process(config, ranks)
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
        if key.startswith(SERVERS_OWN):
            raise RollcastError(
                f"{key} cannot reach environment.servers, which make their own environments. "
                "Give it to `envserver` instead."
            )
    offers = query_servers(config.environment.addresses, config.environment.patience_s)
    served = offers[0].description
    config = _with(configure(settings, ranks, served.name), layout=config.layout)
    # A test makes the environment that is recorded, so record one only if it is what is served.
    plain = served.name == config.environment.id and not served.customized
    recipe: dict[str, Any] = {"id": served.name if plain else None, "kwargs": {}, "wrappers": []}
    return _with(config, environment=_with(config.environment, **recipe)), offers


def _in_one_process(config: Config, ranks: int) -> Config:
    if ranks > 1:
        raise RollcastError("executor=debug is one process. Start it without a launcher.")
    envs = "server" if config.environment.servers or config.environment.python else "inline"
    return _with(config, layout=_with(config.layout, ranks=1, actors=1, envs=envs))


def _with(section: S, **changes: Any) -> S:
    return section.model_copy(update=changes)
