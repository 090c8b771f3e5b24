"""Chooses, for each env server, whether inference runs beside it or beside the learner."""

import math
from typing import NamedTuple

from rollcast.proto.network.speed import NEAR_S, LinkSpeed

_IMAGE_COMPRESSION = 10
"""A guess at how much smaller a simulator's images of bytes become."""
_LEAST_GAIN = 2


class Traffic(NamedTuple):
    """What one rank and one server exchange in a round."""

    unroll: int
    envs: int
    number_bytes: int
    image_bytes: int
    """The bytes of images in one step of one environment. `number_bytes` has the rest."""
    weights_bytes: int
    ranks: int = 1
    """How many ranks use the server."""


class Route(NamedTuple):
    server: str
    speed: LinkSpeed
    acts_there: bool = False
    hindrance: str = ""
    """Why inference does not run beside the server, though that would be quicker."""
    shares_weights: bool = False
    """Whether the ranks that act there send each version of the weights once between them."""

    def __str__(self) -> str:
        trip_s, rate = self.speed
        link = f"{1000 * trip_s:.3g} ms round trip"
        link += f", {8e-6 * rate:,.0f} Mbit/s" * math.isfinite(rate)
        link += ", compressed" * self.speed.is_narrow
        where = "acting beside the server" if self.acts_there else "acting here, by steps"
        return f"{link}: {where}" + f". {self.hindrance}" * bool(self.hindrance)


def link_seconds(speed: LinkSpeed, traffic: Traffic, acts_there: bool) -> float:
    """Return the seconds that the link adds to a round. `acts_there` saves the round trips."""
    image_bytes = traffic.image_bytes / (_IMAGE_COMPRESSION if speed.is_narrow else 1)
    moved = traffic.unroll * traffic.envs * (traffic.number_bytes + image_bytes)
    if acts_there:
        return max(moved, traffic.weights_bytes) / speed.bytes_per_s
    return traffic.unroll * speed.round_trip_s + moved / speed.bytes_per_s


def gains_by_sharing_weights(speed: LinkSpeed, traffic: Traffic) -> bool:
    """Return whether sending the weights once for all ranks saves more than a round trip."""
    return (traffic.ranks - 1) * traffic.weights_bytes / speed.bytes_per_s > speed.round_trip_s


def gains_by_acting_there(speed: LinkSpeed, traffic: Traffic) -> bool:
    there_s, here_s = (link_seconds(speed, traffic, there) for there in (True, False))
    return speed.round_trip_s > NEAR_S and _LEAST_GAIN * there_s < here_s
