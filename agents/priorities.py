"""Prioritised replay (Schaul et al., 2016), over the slots of a `Replay`."""

import numpy as np

from rollcast.accel.backend import SumTree
from rollcast.agents.interface import NamedArrays

_FLOOR = 1e-3
"""Added to every error, so that no step is left with no chance of being drawn."""


class Priorities:
    def __init__(self, tree: SumTree, alpha: float) -> None:
        self._tree = tree
        self._alpha = alpha
        self._largest = 1.0

    def insert(self, slots: np.ndarray, emptied: np.ndarray, errors: np.ndarray | None) -> None:
        """With no `errors` to go by, new steps get the largest priority yet."""
        if errors is None:
            self._tree.set(slots.ravel(), np.full(slots.size, self._largest))
        else:
            self.update(slots.ravel(), errors.ravel())
        self._tree.set(emptied, np.zeros(len(emptied)))

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        # An error that is not finite stops the run when it reaches a gradient, not here.
        priorities = (np.nan_to_num(np.abs(errors)).astype(np.float64) + _FLOOR) ** self._alpha
        self._largest = max(self._largest, float(priorities.max()))
        self._tree.set(slots, priorities)

    def export(self, slots: np.ndarray) -> NamedArrays:
        return {"priority": self._tree.get(slots), "largest_priority": np.array([self._largest])}

    def restore(self, slots: np.ndarray, saved: NamedArrays) -> None:
        """Steps that were saved without priorities all start alike."""
        self._tree.set(slots, saved.get("priority", np.ones(len(slots))))
        self._largest = max(self._largest, *saved.get("largest_priority", np.ones(1)).tolist())

    def draw(
        self, size: int, rng: np.random.Generator, beta: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw a slot from each equal part of the total. Weights are scaled to a largest of 1."""
        slots = self._tree.find((np.arange(size) + rng.random(size)) * (self._tree.total / size))
        priorities = self._tree.get(slots)
        return slots, ((priorities.min() / priorities) ** beta).astype(np.float32)
