"""Prioritised replay (Schaul et al., 2016), over the slots of a `Replay`."""

import numpy as np

from rollcast.accel.backend import SumTree
from rollcast.agents.common.interface import NamedArrays

MIN_ERROR = 1e-3
"""The amount added to every TD error, so that every step has a chance of being drawn."""


class Priorities:
    """The priority of each replay slot, kept in a sum tree."""

    def __init__(self, tree: SumTree, alpha: float) -> None:
        self._tree = tree
        self._alpha = alpha
        self._max_priority = 1.0

    def insert(self, slots: np.ndarray, emptied: np.ndarray, errors: np.ndarray | None) -> None:
        """Set new steps' priorities from `errors`, or to the largest so far. Zero `emptied`."""
        if errors is None:
            self._tree.set(slots.ravel(), np.full(slots.size, self._max_priority))
        else:
            self.update(slots.ravel(), errors.ravel())
        self._tree.set(emptied, np.zeros(len(emptied)))

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        # An error that is not finite stops the run when it reaches a gradient, not here.
        priorities = (np.nan_to_num(np.abs(errors)).astype(np.float64) + MIN_ERROR) ** self._alpha
        self._max_priority = max(self._max_priority, float(priorities.max()))
        self._tree.set(slots, priorities)

    def forget_largest(self, slots: int) -> None:
        """Give new steps the largest priority among the tree's `slots`, not the largest so far."""
        self._max_priority = max(1.0, float(self._tree.get(np.arange(slots)).max()))

    def export(self, slots: np.ndarray) -> NamedArrays:
        return {
            "priority": self._tree.get(slots),
            "largest_priority": np.array([self._max_priority]),
        }

    def restore(self, slots: np.ndarray, saved: NamedArrays) -> None:
        """Load what `export` returned. Steps that were saved without priorities all get 1."""
        self._tree.set(slots, saved.get("priority", np.ones(len(slots))))
        self._max_priority = max(
            self._max_priority, *saved.get("largest_priority", np.ones(1)).tolist()
        )

    def sample(
        self, size: int, rng: np.random.Generator, beta: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return slots and their importance weights, of which the largest is 1.

        Sampling is stratified: one slot comes from each of `size` equal parts of the total
        priority.
        """
        slots = self._tree.find((np.arange(size) + rng.random(size)) * (self._tree.total / size))
        priorities = self._tree.get(slots)
        return slots, ((priorities.min() / priorities) ** beta).astype(np.float32)
