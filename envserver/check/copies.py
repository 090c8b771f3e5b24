"""Detects a random environment whose copies or seeds all give the same episodes."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from rollcast.proto.spaces import Leaves

HOW_TO_SEED = "Draw all that is random from the seed that reset is given, as self.np_random does."
IGNORED_SEED = (
    "The environment's reset seems to ignore its seed, so runs with different seeds may play the "
    f"same episodes. {HOW_TO_SEED}"
)
_WATCHED_EPISODES = 32
_LEAST_DISTINCT = 4
"""The number of distinct starts that two environments must share to count as copies."""


def looks_random(starts: Sequence[np.ndarray]) -> bool:
    """Return whether episodes' first observations vary, and neither count up nor go round."""
    rows = np.array(starts, np.float64)
    repeats = any((rows[n:] == rows[:-n]).all() for n in range(1, len(rows) // 2 + 1))
    return not repeats and len(np.unique(np.diff(rows, axis=0).round(4), axis=0)) > 2


def ignores_seed(reset: Callable[[list[int]], Leaves], size: int) -> bool:
    """Return whether one seed gives a batch different starts, or two give the same random ones."""
    other, first, again = (
        np.hstack([leaf.reshape(size, -1) for leaf in reset([*range(seed, seed + size)])])
        for seed in (size, 0, 0)
    )
    return bool((first != again).any() or ((first == other).all() and looks_random([*first])))


class CopyWatch:
    """Detects copies, by comparing how episodes begin in up to four of a run's environments."""

    def __init__(self) -> None:
        self._starts: dict[tuple[int, int], list[bytes]] = {}
        self._is_done = False

    def sees_copies(self, group: int, frames: Leaves, age: np.ndarray) -> bool:
        """Record a rollout's episode starts. Return True once, when two environments match."""
        if self._is_done:
            return False
        stacked = len(frames[0]) - len(age)
        for env in range(min(2, age.shape[1])):
            if (group, env) in self._starts or len(self._starts) < 4:
                rows = stacked + np.flatnonzero(age[:-1, env] == 0)[:_WATCHED_EPISODES]
                starts = self._starts.setdefault((group, env), [])
                starts += [b"".join(_as_bytes(leaf[row, env]) for leaf in frames) for row in rows]
        pairs = [list(zip(*both, strict=False)) for both in combinations(self._starts.values(), 2)]
        alike = [pair for pair in pairs if all(first == second for first, second in pair)]
        found = any(len(set(pair)) >= _LEAST_DISTINCT for pair in alike)
        is_settled = (len(self._starts) == 4 and not alike) or any(
            len(starts) >= _WATCHED_EPISODES for starts in self._starts.values()
        )
        self._is_done = found or is_settled
        return found


def _as_bytes(frame: Any) -> bytes:
    return (frame.numpy(force=True) if hasattr(frame, "numpy") else frame).tobytes()
