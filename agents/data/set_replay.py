"""Replay of observations that have sets, which stores their elements without any padding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollcast.agents.common.interface import NamedArrays
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.data.replay import Replay
from rollcast.proto.sets import SetLeaves, without_padding

ROOM = 1.5
"""A pool's size over that of the elements that a full replay is expected to have."""
_LEAST_ROOM = 1.2


class Pool:
    """Holds one leaf of all stored sets' elements, end to end. It is compacted when full."""

    def __init__(self, leaves: SetLeaves) -> None:
        self.leaves = leaves
        self.elements = np.empty(0)
        """The array, which is replaced to grow. Its last `leaves.size` rows stay as padding."""
        self.used = 0
        self.unchanged = 0
        """The number of leading elements that have not moved since a reader last set this."""


class SetReplay(Replay):
    """A replay whose sets' elements are in pools. Their rings hold each set's offset there."""

    def __init__(self, sets: Sequence[SetLeaves], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sets = sets
        self.pools = {leaf: Pool(one) for one in sets for leaf in one.elements}

    def insert(self, rollout: Rollout, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        frames, finals = (
            list(without_padding(self._sets, x)) for x in (rollout.frames, rollout.final_frames)
        )
        for leaf, pool in self.pools.items():
            lengths = frames[pool.leaves.length]
            both = np.append(lengths, finals[pool.leaves.length])
            starts = self._add(leaf, np.concatenate([frames[leaf], finals[leaf]]), both)
            frames[leaf] = starts[: lengths.size].reshape(lengths.shape)
            finals[leaf] = starts[lengths.size :]
        placed = replace(rollout, frames=tuple(frames), final_frames=tuple(finals))
        return super().insert(placed, columns)

    def export(self, column: int) -> NamedArrays:
        saved = super().export(column)
        for leaf, pool in self.pools.items() if saved else ():
            lengths = saved[f"frames.{pool.leaves.length}"]
            saved[f"elements.{leaf}"] = pool.elements[_places(saved[f"frames.{leaf}"], lengths)]
            saved[f"frames.{leaf}"] = _starts(lengths)
        return saved

    def restore(self, column: int, saved: NamedArrays) -> None:
        saved = dict(saved)
        for leaf, pool in self.pools.items():
            lengths = saved[f"frames.{pool.leaves.length}"]
            saved[f"frames.{leaf}"] = self._add(leaf, saved[f"elements.{leaf}"], lengths)
        super().restore(column, saved)

    def _add(self, leaf: int, elements: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Append the elements of sets of these lengths, and return where each set starts."""
        pool = self.pools[leaf]
        padding = pool.leaves.size
        if pool.used + len(elements) + padding > len(pool.elements):
            kept = elements[:0]
            if self._frames:
                held = self._frames[pool.leaves.length].ravel()
                kept = pool.elements[_places(self._frames[leaf].ravel(), held)]
                self._frames[leaf].flat = _starts(held)
            count = len(kept) + len(elements)
            if _LEAST_ROOM * count + padding > len(pool.elements):
                filled = (self._newest.sum() + len(lengths)) / self._age.size
                size = int(ROOM * count / min(1, filled)) + padding
                pool.elements = np.zeros((size, *elements.shape[1:]), elements.dtype)
            pool.elements[: len(kept)] = kept
            pool.used = len(kept)
            pool.unchanged = 0
        first = pool.used
        pool.used += len(elements)
        pool.elements[first : pool.used] = elements
        return first + _starts(lengths)


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths, dtype=np.int64) - lengths


def _places(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the place of every element of these sets, in order."""
    return np.repeat(starts - _starts(lengths), lengths) + np.arange(lengths.sum())
