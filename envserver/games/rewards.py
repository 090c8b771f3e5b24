"""Squares a turn-based game's two records of rewards: its `rewards`, and what `last()` gives."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from rollcast.runtime.errors import RollcastError


def reward_as_number(player: Hashable, reward: Any) -> float:
    try:
        return float(reward)
    except (TypeError, ValueError):
        raise RollcastError(
            f"The game gave {player} a reward of {reward!r:.80}. Give one number."
        ) from None


class Payments:
    """One game's rewards. They are paid from `rewards` at once, and corrected to `last()`'s."""

    def __init__(self, paid: Mapping[Hashable, float] | None = None) -> None:
        self._due: dict[Hashable, float] = defaultdict(float)
        self._since_move: dict[Hashable, float] = defaultdict(float, paid or {})
        self._listed: dict[Hashable, float] = defaultdict(float, paid or {})
        """The sum of all that `rewards` has held for each player."""

    def add_move(self, mover: Hashable, rewards: Mapping[Hashable, Any]) -> None:
        self._since_move[mover] = 0.0
        for player, given in rewards.items():
            reward = reward_as_number(player, given)
            self._due[player] += reward
            self._since_move[player] += reward
            self._listed[player] += reward

    def correct(self, player: Hashable, from_last: Any) -> None:
        """Make what a player has had since its move equal to what `last()` gives it.

        That says nothing if it is 0 or the whole game's sum, as in a game that never adds to
        `_cumulative_rewards` or never clears them.
        """
        total = reward_as_number(player, from_last)
        known = 0.0, self._since_move[player], self._listed[player]
        if not any(math.isclose(total, x, rel_tol=1e-5) for x in known):  # it may sum in float32
            self._due[player] += total - self._since_move[player]
            self._since_move[player] = total

    def take(self) -> dict[Hashable, float]:
        """Return what has not been paid yet."""
        due = self._due
        self._due = defaultdict(float)
        return due
