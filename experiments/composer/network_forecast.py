"""Forecasts how a network link, and more nodes, change a layout's speed."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from rollcast.deploy.network.routes import Route, Traffic, link_seconds
from rollcast.experiments.composer.forecast import Cost, LayoutSizes, StepCost, round_seconds
from rollcast.proto.network.speed import LinkSpeed

_REPORT_S = 3e-6
"""About what a rank spends on one group's report of a round, on one core of an AMD EPYC."""
MOST_NODES = 1_000_000


class FarNodes(NamedTuple):
    """The user's figures for the link to the env servers. Any that is None is measured."""

    round_trip_ms: float | None = None
    mbit: float | None = None
    counts: Sequence[int] = ()
    """The numbers of nodes to forecast for."""

    def link_in_place_of(self, measured: LinkSpeed) -> LinkSpeed:
        return LinkSpeed(
            self.round_trip_ms / 1000 if self.round_trip_ms else measured.round_trip_s,
            self.mbit * 1e6 / 8 if self.mbit else measured.bytes_per_s,
        )


class Update(NamedTuple):
    """One rank's learning in a round."""

    cost: Cost
    all_reduce_s: float = 0
    """The seconds of all-reduce that each doubling of the ranks adds."""


class Network(NamedTuple):
    """The one link through which all the ranks reach all the servers."""

    route: Route
    traffic: Traffic
    """The bytes that one group sends over the link."""
    servers: int
    pairs: int
    """The number of pairs of a rank and a server that talk over the link."""


class Forecast(NamedTuple):
    """A layout and its costs. `step` leaves the link out."""

    sizes: LayoutSizes
    step: StepCost
    update: Update
    network: Network | None

    def seconds(self, growth: float = 1) -> float:
        """Return a round's length, with `growth` times the servers, the ranks and their cores."""
        shared = self._shared_seconds(growth)
        extra_s = shared["all-reduce"] + shared["reports"]
        learning = Cost(*(seconds + extra_s for seconds in self.update.cost))
        sizes = self.sizes
        step = self.step
        if network := self.network:
            route = network.route
            if route.acts_there:  # each resident acts for its own groups, on its server's cores
                sizes = sizes._replace(actors=math.ceil(network.pairs / sizes.ranks))
                step = step._replace(total=step.total._replace(cpu_seconds=0))
            else:
                wait_s = link_seconds(route.speed, network.traffic, False) / sizes.unroll
                step = step._replace(total=step.total._replace(seconds=step.total.seconds + wait_s))
        return round_seconds(sizes, step, learning, shared["link"])

    def for_nodes(self, nodes: int) -> dict[str, Any]:
        """Return the speed with this many servers, and the seconds a round that grow with them."""
        assert self.network
        growth = nodes / self.network.servers
        ranks = self.sizes.ranks * growth
        steps = ranks * self.sizes.groups * self.network.traffic.envs * self.sizes.unroll
        seconds = self.seconds(growth)
        shared = self._shared_seconds(growth)
        return {
            "nodes": nodes,
            "ranks": math.ceil(ranks),
            "steps_per_second": steps / seconds,
            "round_s": seconds,
            **{f"{part}_s".replace("-", "_"): taken for part, taken in shared.items()},
        }

    def limits(self) -> dict[str, int]:
        """Return the node count at which each shared stage alone fills a round, fewest first."""
        assert self.network
        round_s = self.seconds()
        found = {}
        for part in self._shared_seconds(1):
            nodes = bisect_left(range(MOST_NODES), round_s, 1, key=partial(self._part_s, part))
            if nodes < MOST_NODES:
                found[part] = nodes
        return dict(sorted(found.items(), key=lambda item: item[1]))

    def _part_s(self, part: str, nodes: int) -> float:
        assert self.network
        return self._shared_seconds(nodes / self.network.servers)[part]

    def _shared_seconds(self, growth: float) -> dict[str, float]:
        ranks = max(1, self.sizes.ranks * growth)
        groups = self.sizes.ranks * self.sizes.groups * growth
        link_s = 0.0
        if network := self.network:
            copies = network.servers if network.route.shares_weights else network.pairs
            traffic = network.traffic._replace(
                envs=round(network.traffic.envs * groups),
                weights_bytes=round(network.traffic.weights_bytes * copies * growth),
            )
            rate_only = network.route.speed._replace(round_trip_s=0)
            link_s = link_seconds(rate_only, traffic, network.route.acts_there)
        return {
            "link": link_s,
            "all-reduce": self.update.all_reduce_s * math.log2(ranks),
            "reports": _REPORT_S * groups,
        }
