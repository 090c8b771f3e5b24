"""Checks an environment's observations against its space, and turns them into leaves.

Shapes are checked as each observation arrives. Values are cast and checked once for a whole batch,
which costs far less than doing so for each environment.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.proto.sets import SetError, padded_value, sets_in
from rollcast.proto.spaces import (
    MASK_KEY,
    Leaves,
    category_counts,
    leaf_paths,
    leaf_spaces,
    mask_size,
    padded_space,
    path_text,
    short_repr,
)
from rollcast.runtime.errors import RollcastError

_SMALL_ARRAY_SIZE = 64

EnvNumbers = Sequence[int] | np.ndarray | None
"""The environment that each row of a batch came from. None means that row n is environment n."""


class BadValueError(RollcastError):
    """A bad observation or reward. Its message is what follows "The environment returned".

    `env` is the environment's number in its group, or None if a whole batch is at fault.
    """

    def __init__(self, message: str, env: int | None = None) -> None:
        super().__init__(message)
        self.env = env

    def with_source(self, name: str, group: range, step: int) -> RollcastError:
        """Return the error with its step and environment. `group` numbers the environments."""
        when = f"step {step}" if step else "step 0, its reset"
        if self.env is not None or len(group) == 1:
            who = f"environment {group[self.env or 0]}"
        else:
            who = f"environments {group[0]} to {group[-1]}"
        return RollcastError(f"At {when}, {who} of a group of {name} returned {self}")


class ObservationReader:
    """Turns observations into leaves. An action mask in `info` becomes one more leaf, the last."""

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, max_set_size: int = 0
    ) -> None:
        self.observation_space = observation_space = padded_space(observation_space, max_set_size)
        self._has_sets = bool(sets_in(observation_space))
        self.action_space = action_space
        self.leaves = leaf_spaces(observation_space)
        self.masked = False
        self.plain_shape = (
            observation_space.shape if type(observation_space) is spaces.Box else None
        )
        """The shape of an unmasked Box observation, which is its own only leaf. Otherwise None."""
        self._paths = leaf_paths(observation_space)
        self._names = [f"an observation{path_text(path)}" for path in self._paths]
        self._dtypes = [leaf.dtype for leaf in self.leaves]
        self._floats = [n for n, dtype in enumerate(self._dtypes) if dtype and dtype.kind == "f"]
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
            self._names.append("an action mask")
            self._dtypes.append(self.leaves[-1].dtype)

    def __call__(
        self, observation: Any, info: dict[str, Any], rows: tuple[int, ...] = ()
    ) -> list[np.ndarray]:
        """Return the leaves of one observation, or of a batch of `rows`.

        They are arrays of numbers with the right shapes, but are neither cast nor copied.
        """
        if (
            self.plain_shape
            and type(observation) is np.ndarray
            and observation.shape == rows + self.plain_shape
            and observation.dtype.kind in "biuf"
        ):
            return [observation]
        if self._has_sets:
            try:
                observation = padded_value(self.observation_space, observation, bool(rows))
            except SetError as error:
                raise BadValueError(str(error)) from None
        arrays = [self._leaf(index, observation, rows) for index in range(len(self._paths))]
        if self.masked:
            arrays.append(self._mask(info.get(MASK_KEY), rows))
        for index, array in enumerate(arrays):
            if array.shape != rows + self.leaves[index].shape:
                raise BadValueError(
                    f"{self._names[index]} of shape {array.shape}, but its spaces say "
                    f"{rows + self.leaves[index].shape}. Make the two agree."
                )
        return arrays

    def cast(self, batch: list[np.ndarray], envs: EnvNumbers = None, copy: bool = False) -> Leaves:
        """Give each leaf in `batch` its space's dtype. Raise if that changes a value.

        Rounding to a narrower float is not a change, but overflowing one is. With `copy`, no leaf
        of the result shares memory with the one that was given.
        """
        for index, dtype in enumerate(self._dtypes):
            given = batch[index]
            if given.dtype == dtype:
                batch[index] = given.copy() if copy else given
                continue
            batch[index], changed = _cast(given, dtype)
            if changed is not None:
                env, value = _first(changed, given, envs)
                raise BadValueError(
                    f"{self._names[index]} with {value} in it, which "
                    f"{short_repr(self.leaves[index])} cannot hold as {dtype}. Convert the value, "
                    "or declare another space.",
                    env,
                )
        return tuple(batch)

    def check(self, batch: Leaves, envs: EnvNumbers = None) -> None:
        """Raise if a batch has a number that is not finite, or a category outside its space."""
        for index in self._floats:
            require_finite(self._names[index], batch[index], envs)
        # Once one-hot encoded, a category that is out of range would look like another value.
        for index, lowest, highest in self._ranges:
            outside = (batch[index] < lowest) | (batch[index] > highest)
            if np.count_nonzero(outside):
                env, value = _first(outside, batch[index], envs)
                raise BadValueError(
                    f"{self._names[index]} with {value} in it, which is outside "
                    f"{short_repr(self.leaves[index])}. Make the two agree.",
                    env,
                )

    def _leaf(self, index: int, observation: Any, rows: tuple[int, ...]) -> np.ndarray:
        leaf = observation
        try:
            for key in self._paths[index]:
                leaf = leaf[key]
        except (LookupError, TypeError):
            found = f"the keys {list(leaf)}" if isinstance(leaf, dict) else repr(leaf)
            raise BadValueError(
                f"no observation{path_text(self._paths[index])}, but only {found:.200}. Return "
                "every part that its space declares."
            ) from None
        if (array := _as_numbers(leaf)) is not None:
            return array
        env = None
        if rows and np.iterable(leaf) and not isinstance(leaf, dict | set | str):
            env = next((n for n, row in enumerate(leaf) if _as_numbers(row) is None), None)
        raise BadValueError(
            f"{self._names[index]} of {leaf if env is None else leaf[env]!r:.200}. Return numbers "
            f"that fit {short_repr(self.leaves[index])}.",
            env,
        )

    def _mask(self, mask: Any, rows: tuple[int, ...]) -> np.ndarray:
        if mask is None:  # as on a last step, which no action follows
            return np.ones(rows + self.leaves[-1].shape, bool)
        if rows and getattr(mask, "dtype", None) == np.object_:  # a batch of lists or tuples
            return np.array([self._mask(row, ()) for row in mask])
        if isinstance(mask, tuple):  # Gymnasium gives a MultiDiscrete's mask part by part
            mask = np.hstack(mask)
        return np.asarray(mask) != 0


def require_finite(what: str, batch: np.ndarray, envs: EnvNumbers = None) -> None:
    # For a few numbers Python is quicker than NumPy, above all when caches are cold.
    if batch.size <= _SMALL_ARRAY_SIZE and math.isfinite(sum(batch.ravel().tolist())):
        return
    finite = np.isfinite(batch)
    if np.count_nonzero(finite) != batch.size:
        env, value = _first(~finite, batch, envs)
        shown = "NaN" if math.isnan(value) else value
        raise BadValueError(f"{what} with {shown} in it. Keep it finite.", env)


def _as_numbers(value: Any) -> np.ndarray | None:
    """Return the value as an array of real numbers, or None if it is ragged or holds others."""
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind == "O" and all(isinstance(x, Real | np.bool_) for x in array.flat):
        with suppress(OverflowError):
            return array.astype(np.longdouble)
    return None


@np.errstate(all="ignore", over="raise")
def _cast(given: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `given` as `dtype`, and a mask of the values that changed, or None if none did."""
    try:
        result = given.astype(dtype, "C")
    except FloatingPointError:
        return given, abs(given) > np.finfo(dtype).max
    if dtype.kind == "f" or given.dtype.kind == "b":
        return result, None
    changed = result != given
    return result, changed if np.count_nonzero(changed) else None


def _first(wrong: np.ndarray, batch: np.ndarray, envs: EnvNumbers) -> tuple[int, Any]:
    """Return the environment and the value at the first place in `batch` that `wrong` marks."""
    place = tuple(np.argwhere(wrong)[0])
    return int(place[0] if envs is None else envs[place[0]]), batch[place]
