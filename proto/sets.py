"""Pads and unpads sets, which are the Gymnasium Sequences in an observation.

Arrays and compiled programs need fixed shapes, so within a process a set is a `PaddedSet`. Messages
and replay leave its padding out.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rollcast.proto.spaces import (
    KeyPath,
    Leaves,
    PaddedSet,
    category_counts,
    flatten,
    leaf_paths,
    leaf_spaces,
    parts_of,
    path_text,
    short_repr,
    unflatten,
)
from rollcast.runtime.errors import RollcastError

RAISE_THE_LIMIT = "Raise agent.max_set_size."
"""The end of the error for an oversized set, by which another process recognises that error."""


class SetError(RollcastError):
    """A set that does not fit its space. Its message is what follows "The environment returned"."""


class SetLeaves(NamedTuple):
    """Where a set lies among an observation's leaves."""

    length: int
    stop: int
    size: int
    """The most elements that the set can have."""
    path: KeyPath = ()

    @property
    def elements(self) -> range:
        return range(self.length + 1, self.stop)

    def present(self, leaves: Sequence[np.ndarray]) -> np.ndarray:
        """Return [..., size] flags for the places that hold an element."""
        return np.arange(self.size) < leaves[self.length][..., None]

    def check(self, length: int) -> None:
        if length > self.size:
            raise SetError(
                f"an observation{path_text(self.path)} of {length} elements, and the limit is "
                f"{self.size}. {RAISE_THE_LIMIT}"
            )


def sets_in(space: Space, path: KeyPath = (), first: int = 0) -> dict[SetLeaves, Any]:
    """Return the space's sets, each with its Sequence. `first` is the number of its first leaf."""
    if isinstance(space, PaddedSet):
        return {SetLeaves(first, first + len(leaf_spaces(space)), space.size, path): space.sequence}
    found: dict[SetLeaves, Any] = {}
    for key, part in parts_of(space).items():
        found |= sets_in(part, (*path, key), first)
        first += len(leaf_paths(part))
    return found


def without_padding(sets: Sequence[SetLeaves], leaves: Leaves) -> Leaves:
    """Replace each set's [..., size, ...] leaves with those of its elements, row after row."""
    packed = list(leaves)
    for one in sets if leaves else ():
        present = one.present(leaves)
        packed[one.length + 1 : one.stop] = [leaves[n][present] for n in one.elements]
    return tuple(packed)


def with_padding(sets: Sequence[SetLeaves], packed: Leaves) -> Leaves:
    """Undo `without_padding`."""
    leaves = list(packed)
    for one in sets:
        present = one.present(packed)
        for n in one.elements:
            leaves[n] = np.zeros(present.shape + packed[n].shape[1:], packed[n].dtype)
            leaves[n][present] = packed[n]
    return tuple(leaves)


def padded_value(space: Space, value: Any, is_batch: bool = False, path: KeyPath = ()) -> Any:
    """Pad a Gymnasium value, or a batch of them, to fit a space with `PaddedSet`s."""
    if isinstance(space, PaddedSet):
        if not is_batch:
            return unflatten(space, iter(_padded_leaves(space, value, path)))
        rows = [_padded_leaves(space, row, path) for row in value]
        return unflatten(space, map(np.array, zip(*rows, strict=True)))
    given = {}
    for key in parts_of(space):
        with suppress(LookupError, TypeError):  # whoever reads the leaves names what is missing
            given[key] = value[key]
    parts = {key: padded_value(space[key], x, is_batch, (*path, key)) for key, x in given.items()}  # type: ignore[index]
    return parts or value


def plain_value(space: Space, value: Any) -> Any:
    """Undo `padded_value`."""
    if not isinstance(space, PaddedSet):
        parts = {key: plain_value(part, value[key]) for key, part in parts_of(space).items()}
        return tuple(parts.values()) if isinstance(space, spaces.Tuple) else parts or value
    length, *leaves = flatten(space, value)
    if length.ndim:
        rows = zip(length, *leaves, strict=True)
        return tuple(plain_value(space, unflatten(space, iter(row))) for row in rows)
    element = space.sequence.feature_space
    if space.sequence.stack:
        return unflatten(element, (leaf[:length] for leaf in leaves))
    return tuple(unflatten(element, (leaf[n] for leaf in leaves)) for n in range(length))


def _padded_leaves(space: PaddedSet, value: Any, path: KeyPath) -> list[np.ndarray]:
    element = space.sequence.feature_space
    try:
        if space.sequence.stack:
            columns: Any = flatten(element, value)
        else:
            columns = [*zip(*(flatten(element, x) for x in value), strict=True)]
        arrays = [np.asarray(x) for x in columns or [()] * len(space.element_leaves)]
        length = len(arrays[0])
        is_right = all(_fits(*x, length) for x in zip(arrays, space.element_leaves, strict=True))
    except (LookupError, TypeError, ValueError):
        is_right = False
    if not is_right:
        raise SetError(
            f"an observation{path_text(path)} of {value!r:.200}. Return numbers that fit "
            f"{short_repr(space)}."
        )
    SetLeaves(0, 0, space.size, path).check(length)
    leaves = [np.array(length, np.int32)]
    for array, leaf in zip(arrays, space.element_leaves, strict=True):
        leaves.append(np.zeros((space.size, *leaf.shape), array.dtype if length else leaf.dtype))
        leaves[-1][:length] = array.reshape(length, *leaf.shape)
    return leaves


def _fits(array: np.ndarray, leaf: Any, length: int) -> bool:
    if not length:
        return not array.size
    if array.dtype.kind not in "biuf" or array.shape != (length, *leaf.shape):
        return False
    if type(leaf) is spaces.Box or not (counts := category_counts(leaf)).size:
        return True
    return bool(((array >= leaf.start) & (array < leaf.start + counts.reshape(leaf.shape))).all())
