"""Checks an environment's observations against its space, and turns them into leaves."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.proto.spaces import MASK_KEY, category_counts, flatten, leaf_spaces, mask_size
from rollcast.runtime.errors import RollcastError


class ObservationReader:
    """Turns observations into leaves. An action mask in `info` becomes one more leaf, the last."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.leaves = leaf_spaces(observation_space)
        self.masked = False
        self.plain_shape = (
            observation_space.shape if type(observation_space) is spaces.Box else None
        )
        """The shape of an unmasked Box observation, which needs no other check. Otherwise None."""
        self._ranges = [
            (index, leaf.start, leaf.start + counts.reshape(leaf.shape) - 1)
            for index, leaf in enumerate(self.leaves)
            if (counts := category_counts(leaf)).size
        ]

    def look_for_mask(self, info: dict[str, Any]) -> None:
        """Note whether the `info` of a reset has an action mask, since no space declares one."""
        if MASK_KEY in info and mask_size(self.action_space) and not self.masked:
            self.masked = True
            self.plain_shape = None
            self.leaves.append(spaces.MultiBinary(mask_size(self.action_space)))

    def __call__(
        self, observation: Any, info: dict[str, Any], rows: tuple[int, ...] = ()
    ) -> list[np.ndarray]:
        """Return the leaves of one observation, or of a batch of `rows`. They are not copies."""
        if (
            self.plain_shape
            and type(observation) is np.ndarray
            and observation.shape == rows + self.plain_shape
        ):
            return [observation]
        arrays = [np.asarray(leaf) for leaf in flatten(self.observation_space, observation)]
        if self.masked:
            arrays.append(self._mask(info.get(MASK_KEY), rows))
        for array, space in zip(arrays, self.leaves, strict=True):
            if array.shape != rows + space.shape:
                what = "an action mask" if self.masked and array is arrays[-1] else "an observation"
                raise RollcastError(
                    f"The environment returned {what} of shape {array.shape}, but its spaces say "
                    f"{rows + space.shape}. Make the two agree."
                )
        # Once one-hot encoded, a category that is out of range would look like another value.
        for index, lowest, highest in self._ranges:
            if ((arrays[index] < lowest) | (arrays[index] > highest)).any():
                raise RollcastError(
                    f"The environment returned the observation {arrays[index]}, which is outside "
                    f"{self.leaves[index]}. Make the two agree."
                )
        return arrays

    def _mask(self, mask: Any, rows: tuple[int, ...]) -> np.ndarray:
        if mask is None:  # as on a last step, which no action follows
            return np.ones(rows + self.leaves[-1].shape, bool)
        if rows and getattr(mask, "dtype", None) == np.object_:  # a batch of lists or tuples
            return np.array([self._mask(row, ()) for row in mask])
        if isinstance(mask, tuple):  # Gymnasium gives a MultiDiscrete's mask part by part
            mask = np.hstack(mask)
        return np.asarray(mask) != 0
