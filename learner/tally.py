"""A run's counters. Every rank keeps the same ones, from what all ranks report each round."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rollcast.learner.config import TrainingConfig

WINDOW = 100


class Episode(NamedTuple):
    steps: int
    """The run's steps when it ended."""
    total: float
    length: int
    actor: int


@dataclass
class Tally:
    steps: int = 0
    rounds: int = 0
    episodes: int = 0
    restarts: int = 0
    seconds: float = 0.0
    recent: deque[Episode] = field(default_factory=lambda: deque(maxlen=WINDOW))
    _first_round: tuple[int, float] = (0, 0.0)
    _last_round_s: float = 0.0

    def add_round(self, steps: int, episodes: Sequence[Episode], seconds: float) -> None:
        self.steps += steps
        self.rounds += 1
        self.episodes += len(episodes)
        self.recent.extend(episodes)
        self.seconds = self._last_round_s = seconds
        if self.rounds == 1:
            self._first_round = self.steps, seconds

    @property
    def mean_return(self) -> float | None:
        return sum(e.total for e in self.recent) / len(self.recent) if self.recent else None

    @property
    def mean_length(self) -> float | None:
        return sum(e.length for e in self.recent) / len(self.recent) if self.recent else None

    @property
    def steps_per_second(self) -> float | None:
        """From the end of the first update to the end of the last, so without start-up."""
        steps, seconds = self._first_round
        return (self.steps - steps) / (self._last_round_s - seconds) if self.rounds > 1 else None

    def reached(self, limits: TrainingConfig) -> str | None:
        """Return the name of a limit on counts that has been reached. Time is voted on instead."""
        mean = self.mean_return if len(self.recent) == WINDOW else None
        if mean is not None and limits.target_return is not None and mean >= limits.target_return:
            return "target_return"
        if limits.steps and self.steps >= limits.steps:
            return "steps"
        if limits.episodes and self.episodes >= limits.episodes:
            return "episodes"
        return None
