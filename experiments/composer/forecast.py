"""Forecasts a layout's speed from what its parts cost, and ranks the layouts."""

import math
from typing import NamedTuple

_TIE_RATIO = 1.03
"""Forecasts within this ratio cannot be told apart, and the simpler layout wins."""
_SOFT_MAX_POWER = 6
"""The power of the p-norm that combines overlapped stages, which delay each other if alike."""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    """The CPU time, summed over every thread and process."""


class StepCost(NamedTuple):
    """The cost of one step of one group, including its inference."""

    total: Cost
    actor_seconds: float
    """How long the step keeps its actor from other groups."""
    worker_seconds: float
    """How long the step keeps its worker from other groups."""

    def with_inference(self, new: Cost, old: Cost) -> "StepCost":
        """Return the cost if inference took `new` instead of `old`, as on another device."""
        extra_s = new.seconds - old.seconds
        extra_cpu_s = new.cpu_seconds - old.cpu_seconds
        total = Cost(self.total.seconds + extra_s, self.total.cpu_seconds + extra_cpu_s)
        return StepCost(total, self.actor_seconds + extra_s, self.worker_seconds)


class LayoutSizes(NamedTuple):
    """The counts that a forecast depends on. `groups`, `actors` and `workers` are per rank."""

    cores: int
    ranks: int
    groups: int
    actors: int
    workers: int
    unroll: int
    overlapped: bool
    """Whether actors collect while the learner learns."""


def round_seconds(sizes: LayoutSizes, step: StepCost, learning: Cost, link_s: float = 0) -> float:
    """Return how long a round takes, given one rank's update and the link's time for all bytes."""
    actor_s = math.ceil(sizes.groups / sizes.actors) * step.actor_seconds
    worker_s = math.ceil(sizes.groups / sizes.workers) * step.worker_seconds
    collecting_s = max(link_s, sizes.unroll * max(step.total.seconds, actor_s, worker_s))
    # Neither phase can be quicker than its CPU time, spread over all the cores.
    ranks_per_core = sizes.ranks / sizes.cores
    collecting_cpu_s = ranks_per_core * sizes.unroll * sizes.groups * step.total.cpu_seconds
    learning_cpu_s = ranks_per_core * learning.cpu_seconds
    if not sizes.overlapped:
        return max(collecting_s, collecting_cpu_s) + max(learning.seconds, learning_cpu_s)
    powers = collecting_s**_SOFT_MAX_POWER + learning.seconds**_SOFT_MAX_POWER
    return max(powers ** (1 / _SOFT_MAX_POWER), collecting_cpu_s + learning_cpu_s)


def best_first(placements: list[dict]) -> list[dict]:
    """Sort by speed, with the simplest first in a tie for fastest, and the unrunnable last."""
    speeds = [row["steps_per_second"] for row in placements if not row["cannot_run"]]
    top_speed = max(speeds, default=math.inf)

    def sort_key(placement: dict) -> tuple:
        speed = placement["steps_per_second"] or 0
        is_tied = speed * _TIE_RATIO >= top_speed
        off_cpu = sum(placement[job] != "cpu" for job in ("inference", "learning", "replay"))
        complexity = (off_cpu, placement["ranks"], placement["actors"]) if is_tied else ()
        return bool(placement["cannot_run"]), not is_tied, complexity, -speed

    return sorted(placements, key=sort_key)
