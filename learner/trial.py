"""Decides whether the present weights earn the target return, from episodes that they play alone.

The recent episodes that reached the target were played by earlier weights, which may have been
better. So learning pauses for a trial, in the run's own environments.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from rollcast.actors.messages import RolloutResult
from rollcast.learner.counters import RECENT_EPISODES

_FEWEST_TO_FAIL = 10
_STANDARD_ERRORS = 2
"""A trial fails early once its mean is this many standard errors below the target."""
_PATIENCE = 4
"""A trial also fails after this many times the steps that it should take."""
_MOST_LAG = 8


@dataclass
class Trial:
    """Scores fixed weights against the target return. Every rank keeps an identical trial."""

    target: float
    version: int
    """The first version of the policy that has the weights on trial."""
    envs: int
    """The number of environments in the whole run."""
    usual_length: float
    returns: list[float] = field(default_factory=list)
    _steps: int = 0
    _played: dict[int, int] = field(default_factory=dict)
    """The steps that each group has taken with the weights on trial."""

    def __str__(self) -> str:
        score = f"{fmean(self.returns):,.4g} over {len(self.returns)}" if self.returns else "no"
        return f"With learning paused, the policy scored {score} episodes."

    def episodes_in(self, results: Iterable[RolloutResult]) -> list[tuple[int, int, float]]:
        """Return the step, group and return of each episode that these weights played whole."""
        found = []
        for result in results:
            if result.rollout.version >= self.version:
                before = self._played.get(result.group, 0)
                self._played[result.group] = before + len(result.rollout.reward)
                ended = result.stats.episodes
                found += [
                    (t, result.group, x) for t, x, length in ended if length <= before + t + 1
                ]
        return found

    def verdict(self, episodes: Sequence[tuple[int, int, float]], unroll: int) -> bool | None:
        """Add a round's episodes. Return whether the weights have passed, or None if undecided."""
        self.returns += [total for *_, total in sorted(episodes)]
        self._steps += unroll
        count = len(self.returns)
        # Short episodes end first, so every environment gets time for a long one.
        wanted = max(RECENT_EPISODES, 2 * self.envs)
        if count >= wanted:
            return fmean(self.returns) >= self.target
        if count >= max(_FEWEST_TO_FAIL, self.envs):
            margin = _STANDARD_ERRORS * stdev(self.returns) / count**0.5
            if fmean(self.returns) + margin < self.target:
                return False
        lag = _MOST_LAG * unroll
        is_stuck = self._steps > _PATIENCE * self.usual_length * (1 + wanted / self.envs) + lag
        return False if is_stuck else None
