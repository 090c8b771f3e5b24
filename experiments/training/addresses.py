"""Where a rank listens for actors, and the addresses that it publishes for others to find it."""

import socket
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rollcast.deploy.local import LocalServer
from rollcast.experiments.config.schema import Config
from rollcast.experiments.training.env_servers import EnvServers
from rollcast.learner.collective import World, on_all_ranks
from rollcast.proto.addresses import Address
from rollcast.proto.keys import key_path, make_key
from rollcast.proto.sockets import Listener, key_to_listen
from rollcast.runtime.machine import under_slurm


class RankEndpoint(NamedTuple):
    listener: Listener
    other_ranks: list[str]
    """The addresses of the other ranks, to which rank 0 may send a guest actor."""


def choose_bind_address(config: Config) -> Address | None:
    """Return where the run listens for other machines, or None if it is for this one alone."""
    if config.layout.bind:
        bind = Address.parse(config.layout.bind)
        key_to_listen(bind)
        return bind
    if under_slurm():  # the user is on another node, which finds the key in the shared home folder
        make_key(key_path())
        return Address("*")
    return None


def listen(bind: Address | None, world: World, scratch: Path, stack: ExitStack) -> RankEndpoint:
    """Open this rank's socket. Rank 0 takes the port in `bind`, and other ranks any free one."""
    addresses = [Address(path=str(scratch / "rank"))]
    if bind:
        addresses.append(replace(bind, port=0) if world.rank else bind)
    listener = on_all_ranks(world, lambda: stack.enter_context(closing(Listener(*addresses))))
    first, *others = world.gather_objects(_with_host(listener.addresses))
    reachable = [rank["addresses"][-1] for rank in others if bind or rank["host"] == first["host"]]
    return RankEndpoint(listener, reachable)


def choose_actor_binds(
    config: Config, envs: EnvServers, bind: Address | None, rank: int, scratch: Path
) -> dict[int, list[Address]]:
    """Return where this rank's actors listen for viewers and guests, if environments are inline."""
    if envs.servers:
        return {}
    actors = [0] if config.executor.type == "debug" else config.actors_of(rank)
    binds = {actor: [Address(path=str(scratch / f"actor-{actor}"))] for actor in actors}
    if bind:  # ports are chosen here, so that they can be published and outlast an actor
        with closing(Listener(*[Address(bind.host)] * len(binds))) as probe:
            for addresses, free in zip(binds.values(), probe.addresses, strict=True):
                addresses.append(Address(bind.host, free.port))
    return binds


def published_addresses(
    config: Config,
    listener: Listener,
    envs: EnvServers,
    actor_binds: dict[int, list[Address]],
    world: World,
) -> dict[str, Any]:
    """Return the addresses for `live.json`. Every rank must call this, and rank 0's is used."""
    servers = [_with_host([address]) for address in config.environment.addresses]
    if isinstance(envs.own, LocalServer):
        servers = world.gather_objects(_with_host(envs.own.addresses))
    if actor_binds:
        actors = [_with_host(binds) | {"inline": True} for binds in actor_binds.values()]
        servers = [actor for of_rank in world.gather_objects(actors) for actor in of_rank]
    return {"learner": _with_host(listener.addresses), "servers": servers}


def _with_host(addresses: list[Address]) -> dict[str, Any]:
    """Add this host's name, since an ipc or loopback address means nothing on another."""
    return {"host": socket.gethostname(), "addresses": [str(a.from_outside) for a in addresses]}
