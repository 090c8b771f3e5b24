"""A run's counters. Every rank keeps the same ones, from what all ranks report each round."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, Self

from rollcast.learner.config import TrainingConfig

RECENT_EPISODES = 100
"""The number of recent episodes that the mean return and length are taken over."""
_COUNTERS = "steps", "rounds", "episodes", "restarts", "next_trial"
_TOTAL = attrgetter("total")
_LENGTH = attrgetter("length")


class Episode(NamedTuple):
    """A finished episode."""

    steps: int
    """The run's step count when the episode ended."""
    total: float
    """The episode's return."""
    length: int
    actor: int


@dataclass
class RunCounters:
    """The totals of a run, over all its ranks and resumes. They are saved in checkpoints."""

    steps: int = 0
    rounds: int = 0
    episodes: int = 0
    restarts: int = 0
    next_trial: int = 0
    """The episode count that must be reached before another trial, after one has failed."""
    seconds: float = 0.0
    exact: bool | None = True
    """Whether the weights are those of a run with no faults and no resume. None if unknown."""
    recent: deque[Episode] = field(default_factory=lambda: deque(maxlen=RECENT_EPISODES))
    _first_round: tuple[int, float] | None = None
    """The steps and seconds after the first round since the run was started or resumed."""
    _last_round_s: float = 0.0

    def add_round(self, steps: int, episodes: Sequence[Episode], seconds: float) -> None:
        self.steps += steps
        self.rounds += 1
        self.episodes += len(episodes)
        self.recent.extend(episodes)
        self.seconds = seconds
        self._last_round_s = seconds
        self._first_round = self._first_round or (self.steps, seconds)

    def to_data(self) -> dict[str, Any]:
        counters = {name: getattr(self, name) for name in _COUNTERS}
        return counters | {
            "seconds": self.seconds,
            "exact": self.exact,
            "recent_episodes": list(self.recent),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        counters = cls(seconds=float(data["seconds"]), exact=data["exact"])
        for name in _COUNTERS:
            setattr(counters, name, int(data[name]))
        counters.recent.extend(Episode(*episode) for episode in data["recent_episodes"])
        return counters

    @property
    def mean_return(self) -> float | None:
        return sum(map(_TOTAL, self.recent)) / len(self.recent) if self.recent else None

    @property
    def mean_length(self) -> float | None:
        return sum(map(_LENGTH, self.recent)) / len(self.recent) if self.recent else None

    @property
    def steps_per_second(self) -> float | None:
        """The speed from the end of the first update to the end of the last, without start-up."""
        first_steps, first_s = self._first_round or (self.steps, 0.0)
        if self.steps <= first_steps:
            return None
        return (self.steps - first_steps) / (self._last_round_s - first_s)

    def meets(self, target: float | None) -> bool:
        """Return whether there are enough recent episodes, and their mean return is the target."""
        is_full = len(self.recent) == RECENT_EPISODES
        return is_full and target is not None and (self.mean_return or 0.0) >= target

    def reached(self, limits: TrainingConfig) -> str | None:
        """Return the name of a count whose limit has been reached, or None.

        The time limit is not checked here. The ranks' clocks differ, so they vote on it.
        """
        if limits.steps and self.steps >= limits.steps:
            return "steps"
        if limits.episodes and self.episodes >= limits.episodes:
            return "episodes"
        return None


def mean_metrics(history: Sequence[dict[str, float]]) -> dict[str, float]:
    """Return each metric's mean over the entries that have it."""
    columns: dict[str, list[float]] = {}
    for metrics in history:
        for name, value in metrics.items():
            columns.setdefault(name, []).append(value)
    return {name: sum(values) / len(values) for name, values in columns.items()}
