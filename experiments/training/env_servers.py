"""Where a rank's environments come from: servers that the user gave, its own, or its actors."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from rollcast.deploy.foreign import StandaloneServers
from rollcast.deploy.layout import EnvPartition, assign_servers
from rollcast.deploy.local import LocalServer, OwnServers
from rollcast.envserver.client.servers import ServerHolds, ServerInfo, query_servers
from rollcast.envserver.local.factory import describe
from rollcast.experiments.config.schema import Config
from rollcast.proto.addresses import Address
from rollcast.proto.description import Description
from rollcast.runtime.lifeline import START_UP_S


@dataclass(frozen=True)
class EnvServers:
    description: Description
    servers: list[str] = field(default_factory=list)
    """Where each of this rank's groups is, by its number in the run. Empty when inline."""
    workers: int = 0
    """In the whole run."""
    own: OwnServers | None = None

    def hold(self, groups: range, run: str, timeout_s: float, stack: ExitStack) -> dict[str, float]:
        """Keep other runs off the groups' servers. Return when each answered, kept up to date."""
        addresses = {Address.parse(self.servers[group]) for group in groups if self.servers}
        return stack.enter_context(closing(ServerHolds(list(addresses), run, timeout_s))).last_heard


def given_servers(offers: Sequence[ServerInfo], sizes: EnvPartition) -> EnvServers:
    seats = assign_servers(sizes, [offer.capacity for offer in offers])
    servers = [str(offers[seat].address) for seat in seats]
    return EnvServers(offers[0].description, servers, sum(offer.workers for offer in offers))


def own_server(
    config: Config,
    sizes: EnvPartition,
    bind: Address | None,
    scratch: Path,
    log: Path,
    stack: ExitStack,
) -> EnvServers:
    """For an inline run it only describes the environment, which thus stays out of the rank."""
    environment = config.environment
    inline = config.layout.envs == "inline"
    if inline and config.executor.type == "debug":
        return EnvServers(describe(environment.recipe))
    if environment.python:
        return _foreign_servers(config, sizes, scratch, log, stack)
    workers, host = (1, "") if inline else (config.layout.workers or 1, bind.host if bind else "")
    server = LocalServer(
        environment.recipe, sizes.count // sizes.ranks, workers, host, scratch, log
    )
    with ExitStack() as briefly:
        (briefly if inline else stack).callback(server.close)
        server.wait(environment.step_timeout_s)
        (offer,) = query_servers(server.addresses[:1], START_UP_S)
    if inline:
        return EnvServers(offer.description)
    servers = [str(offer.address)] * sizes.groups
    return EnvServers(offer.description, servers, workers * sizes.ranks, server)


def _foreign_servers(
    config: Config, sizes: EnvPartition, scratch: Path, log: Path, stack: ExitStack
) -> EnvServers:
    count = config.layout.workers or 1
    capacity = sizes.count // sizes.ranks
    servers = StandaloneServers(config.environment, capacity, count, scratch, log)
    stack.callback(servers.close)
    servers.wait(config.environment.step_timeout_s)
    (offer,) = query_servers(servers.addresses[:1], START_UP_S)
    seats = [str(servers.addresses[group // sizes.ranks % count]) for group in range(sizes.groups)]
    return EnvServers(offer.description, seats, count * sizes.ranks, servers)
