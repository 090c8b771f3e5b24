"""A layout's steps per second, from what its parts cost."""

import math
from typing import NamedTuple

_SAME = 1.03
"""Forecasts within this ratio cannot be told apart, and the simpler layout wins."""
_SHARPNESS = 6
"""Stages that are nearly level hold each other up, so a round takes longer than the slowest."""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float


class Stepping(NamedTuple):
    """One step of one group, with its inference."""

    whole: Cost
    actor_seconds: float
    worker_seconds: float
    """How long it keeps each of those from their other groups."""

    def acting_on(self, device: Cost, instead_of: Cost) -> "Stepping":
        seconds, cpu = (ours - its for ours, its in zip(device, instead_of, strict=True))
        whole = Cost(self.whole.seconds + seconds, self.whole.cpu_seconds + cpu)
        return Stepping(whole, self.actor_seconds + seconds, self.worker_seconds)


class Shape(NamedTuple):
    cores: int
    ranks: int
    groups: int
    actors: int
    workers: int
    """These three are for each rank."""
    unroll: int
    overlapped: bool


def round_seconds(shape: Shape, step: Stepping, learning: Cost) -> float:
    """`learning` is one rank's, for a round."""
    queues = (
        math.ceil(shape.groups / shape.actors) * step.actor_seconds,
        math.ceil(shape.groups / shape.workers) * step.worker_seconds,
    )
    collecting = shape.unroll * max(step.whole.seconds, *queues)
    per_core = shape.ranks / shape.cores
    collecting_cpu = per_core * shape.unroll * shape.groups * step.whole.cpu_seconds
    learning_cpu = per_core * learning.cpu_seconds
    if not shape.overlapped:
        return max(collecting, collecting_cpu) + max(learning.seconds, learning_cpu)
    slowest = (collecting**_SHARPNESS + learning.seconds**_SHARPNESS) ** (1 / _SHARPNESS)
    return max(slowest, collecting_cpu + learning_cpu)


def best_first(placements: list[dict]) -> list[dict]:
    """Those that cannot run come last."""
    speeds = [p["steps_per_second"] for p in placements if not p["cannot_run"]]

    def merit(placement: dict) -> tuple:
        speed = placement["steps_per_second"] or 0
        level = speed * _SAME >= max(speeds, default=math.inf)
        on_devices = sum(placement[job] != "cpu" for job in ("inference", "learning", "replay"))
        parts = on_devices, placement["ranks"], placement["actors"]
        return bool(placement["cannot_run"]), not level, parts if level else (), -speed

    return sorted(placements, key=merit)
