"""Reconciles a turn-based game's two records of rewards: its `rewards`, and `last()`'s."""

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
    """The rewards due to each player. They come from `rewards`, and are corrected by `last()`."""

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
        """Correct a player's reward since its last move to the total that `last()` gives.

        A total of 0, or of the whole game, is ignored. It comes from a game that never adds to
        `_cumulative_rewards` or never clears them.
        """
        total = reward_as_number(player, from_last)
        known = 0.0, self._since_move[player], self._listed[player]
        if not any(math.isclose(total, x, rel_tol=1e-5) for x in known):  # it may sum in float32
            self._due[player] += total - self._since_move[player]
            self._since_move[player] = total

    def take(self) -> dict[Hashable, float]:
        """Return each player's unpaid reward, and mark it as paid."""
        due = self._due
        self._due = defaultdict(float)
        return due
