"""The pool of past versions that self-play draws opponents from, and Elo ratings against them."""

import numpy as np

from rollcast.agents.common.interface import NamedArrays
from rollcast.agents.common.team_settings import SelfPlayConfig
from rollcast.proto.codec import prefixed
from rollcast.runtime.seeding import stream

_PAST = ".past"
"""The suffix of a past version's arrays, which tells them from a team's own."""
_POINTS_PER_GAME = 4
_MOST_GAMES = 100
"""The most games that a round counts as, so that the rating does not overshoot."""


def expected_score(rating: float, opponent: np.ndarray) -> np.ndarray:
    return 1 / (1 + 10 ** ((opponent - rating) / 400))


def rating_change(games: float, surplus: float) -> float:
    """Return the Elo change for games whose total score was `surplus` above the expected."""
    return _POINTS_PER_GAME * surplus * min(1, _MOST_GAMES / games) if games else 0.0


class Pool:
    """A ring of past versions. Each keeps its rating from when it joined. The first has 0."""

    def __init__(self, config: SelfPlayConfig, seed: int, example: NamedArrays) -> None:
        self._config = config
        self._seed = seed
        self._versions = {
            key: np.zeros((config.pool, *x.shape), x.dtype)
            for key, x in example.items()
            if not key.startswith("reward_scale@")  # an opponent only acts
        }
        self._ratings = np.zeros(config.pool)
        self._joined = np.zeros(1, np.int64)
        """How many versions have joined, including those that have since been replaced."""
        self._joined_at = np.zeros(1, np.int64)
        self._drawn = np.zeros(1, np.int64)
        self.rating = np.zeros(1)
        """The current version's Elo rating."""

    @property
    def size(self) -> int:
        return min(self._joined.item(), self._config.pool)

    def is_due(self, steps: int) -> bool:
        every = self._config.every_steps
        return not self.size or steps // every > self._joined_at.item() // every

    def add(self, weights: NamedArrays, steps: int) -> None:
        slot = self._joined.item() % self._config.pool
        for key, versions in self._versions.items():
            versions[slot] = weights[key]
        self._ratings[slot] = self.rating.item()
        self._joined += 1
        self._joined_at[0] = steps

    def draw(self, steps: int) -> None:
        """Choose the next round's opponent. With one for all games, inference stays in batches."""
        self._drawn[0] = stream(self._seed, "opponent", steps).integers(self.size)

    def opponent(self) -> NamedArrays:
        if not self.size:
            return {}
        slot = self._drawn.item()
        weights = {key: np.array(array[slot]) for key, array in self._versions.items()}
        return _as_past(weights | {"rating": self._ratings[[slot]]})

    def state(self) -> NamedArrays:
        """Return the pool's live arrays, to checkpoint."""
        counts = {"joined": self._joined, "joined_at": self._joined_at, "drawn": self._drawn}
        ratings = {"ratings": self._ratings, "rating": self.rating}
        return prefixed("pool", _as_past(self._versions) | counts | ratings)


def past_version(weights: NamedArrays) -> NamedArrays:
    """Return the opponent's arrays and its `rating`, from the weights that actors get."""
    return {key.removesuffix(_PAST): x for key, x in weights.items() if key.endswith(_PAST)}


def _as_past(arrays: NamedArrays) -> NamedArrays:
    return {key + _PAST: array for key, array in arrays.items()}
