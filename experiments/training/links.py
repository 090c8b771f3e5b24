"""Measures a rank's links to the servers that the user gave, and sets up what slow ones need."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing

import numpy as np

from rollcast.agents.common.interface import Agent
from rollcast.deploy.layout import LayoutConfig
from rollcast.deploy.network.routes import (
    Route,
    Traffic,
    gains_by_acting_there,
    gains_by_sharing_weights,
)
from rollcast.deploy.network.tunnel import Tunnel
from rollcast.deploy.placement import Placement
from rollcast.envserver.client.servers import ServerInfo
from rollcast.experiments.config.schema import Config
from rollcast.experiments.training.env_servers import EnvServers
from rollcast.learner.feed import Feed
from rollcast.proto.addresses import Address
from rollcast.proto.connection import Connection
from rollcast.proto.network.speed import LinkSpeed, measure_link
from rollcast.proto.spaces import leaf_bytes
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.release import release
from rollcast.runtime.stopwatch import Stopwatch

_RESIDENTS_WAIT_S = 120.0
"""The longest wait for actors on the servers. Later ones take their groups when ready."""


def choose_routes(
    config: Config,
    given: Sequence[ServerInfo],
    envs: EnvServers,
    agent: Agent,
    placement: Placement,
    rank: int,
) -> list[Route]:
    """Return a route for each given server that has some of this rank's groups."""
    partition = config.partition
    groups = Counter(envs.servers[group] for group in partition.groups_of(rank) if given)
    ranks = Counter(
        server
        for other in range(partition.ranks if given else 0)
        for server in {envs.servers[group] for group in partition.groups_of(other)}
    )
    routes = []
    for server in (x for x in given if str(x.address) in groups):
        with closing(Connection(server.address)) as peer:
            speed = measure_link(peer, config.environment.patience_s, server.takes_probes)
        traffic = traffic_of(agent, groups[str(server.address)] * partition.group_size)
        traffic = traffic._replace(ranks=ranks[str(server.address)])
        inference = placement.inference
        routes.append(choose_route(config.layout, server, speed, traffic, agent, inference))
    return routes


def choose_route(
    layout: LayoutConfig,
    server: ServerInfo,
    speed: LinkSpeed,
    traffic: Traffic,
    agent: Agent,
    inference: str,
) -> Route:
    wish = layout.acts_at
    is_wanted = wish == "server" or (wish == "auto" and gains_by_acting_there(speed, traffic))
    hindrance = _hindrance(layout, server, agent, inference) if is_wanted else ""
    if hindrance and wish == "server":
        raise RollcastError(f"layout.acts_at=server cannot be, for {server.address}. {hindrance}")
    shares = gains_by_sharing_weights(speed, traffic)
    return Route(str(server.address), speed, is_wanted and not hindrance, hindrance, shares)


def traffic_of(agent: Agent, envs: int) -> Traffic:
    leaves = agent.description.observation_leaves
    sizes = leaf_bytes(leaves)
    images = sum(n for n, x in zip(sizes, leaves, strict=True) if x.dtype == np.uint8)
    teams = getattr(agent, "agents", {"": agent}).values()
    weights = 4 * sum(getattr(x, "policy_size", int)() for x in teams)
    return Traffic(agent.config.unroll, envs, sum(sizes) - images, images, weights)


def open_tunnels(
    routes: Sequence[Route],
    run: str,
    rank: int,
    listening: Address,
    stopwatch: Stopwatch,
    stack: ExitStack,
) -> list[Tunnel]:
    tunnels = (Tunnel(x, run, rank, listening, stopwatch) for x in routes if x.acts_there)
    return [stack.enter_context(closing(tunnel)) for tunnel in tunnels]


def wait_for_residents(tunnels: Sequence[Tunnel], feed: Feed) -> None:
    """Wait for the actors on the servers to join, since a round without them may be far slower."""
    deadline = time.monotonic() + _RESIDENTS_WAIT_S
    while any(x.is_starting for x in tunnels) and time.monotonic() < deadline:
        feed.serve(0.02)
    feed.serve(0.02 * bool(tunnels))


def _hindrance(layout: LayoutConfig, server: ServerInfo, agent: Agent, inference: str) -> str:
    """Return why an actor cannot run on a server, as advice, or "" if it can."""
    if layout.inference != "auto" and inference != "cpu":
        return f"To act beside it, on its CPU, leave layout.inference={layout.inference} out."
    if layout.bitstream:
        return "To act beside it, on its CPU, leave layout.bitstream out."
    if agent.recorded_acting() is None:
        return "It could act there if the agent's acting were compiled."
    if server.release != release():
        return f"To act there, serve it with `envserver` of Rollcast {release()}."
    if server.lacks:
        install = f"pip install {' '.join(server.lacks):.80}"
        return f"To act there, run `{install}` on that machine, and start the server again."
    return ""
