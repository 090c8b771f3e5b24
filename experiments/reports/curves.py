"""The statistics of several runs' learning curves, in which a failed run still counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Curve(NamedTuple):
    """A run's mean return over its last 100 episodes, against steps or seconds."""

    x: np.ndarray
    returns: np.ndarray


@dataclass
class Curves:
    """The curves of one configuration's runs."""

    healthy: list[Curve]
    failed: list[Curve]

    @property
    def count(self) -> int:
        return len(self.healthy) + len(self.failed)

    @property
    def end(self) -> float:
        """The furthest x that every healthy run has reached or, if all failed, that any did."""
        if self.healthy:
            return min(curve.x[-1] for curve in self.healthy)
        return max((curve.x[-1] for curve in self.failed), default=0.0)

    def at(self, x: float) -> list[float]:
        """Return the value of each run at `x`, other than those that have none yet."""
        curves = (*self.healthy, *self.failed)
        reached = [float(np.interp(x, *one)) for one in curves if one.x[0] <= x <= one.x[-1]]
        if self.healthy and not reached:
            return []
        return with_failures(reached, [one.returns[-1] for one in self.failed if one.x[-1] < x])


def with_failures(scores: Sequence[float], last_scores: Sequence[float]) -> list[float]:
    """Return `scores`, with a stand-in score for each run that failed before it was scored.

    A failed run keeps its last score, but gets no more than the lowest of the others. So a
    failure never raises a mean, as leaving the run out would.
    """
    lowest = min(scores, default=math.inf)
    return [*scores, *(float(min(last, lowest)) for last in last_scores)]


def ci95(values: Sequence[float]) -> float | None:
    """Return half the width of Student's 95% confidence interval for the values' mean."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(len(values)))
