"""Gymnasium spaces as plain data, and their values as flat tuples of arrays.

A value of a Dict or Tuple space is a tree. Everywhere past the environment it is that tree's
leaves, depth first in the space's own order.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space
from gymnasium.vector.utils import batch_space

from rollcast.proto.codec import DTYPES, ProtocolError, is_shape
from rollcast.runtime.errors import RollcastError

MAX_ELEMENTS = 1 << 24
MAX_LEAVES = 256
MAX_SET_SIZE = 4096

MASK_KEY = "action_mask"
_LEAF_TYPES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary

Leaves = tuple[np.ndarray, ...]
KeyPath = tuple[str | int, ...]
"""The Dict keys and Tuple indices that lead to a part of a space."""


class PaddedSet(spaces.Dict):
    """A Sequence as arrays: its `length`, and its `elements` followed by zeros, `size` in all."""

    def __init__(self, sequence: spaces.Sequence, size: int) -> None:
        self.sequence = sequence
        self.size = size
        self.element_leaves = leaf_spaces(sequence.feature_space)
        length = spaces.Discrete(size + 1, dtype=np.int32)
        elements = _mapped(sequence.feature_space, self._repeated)
        super().__init__([("length", length), ("elements", elements)])

    def __repr__(self) -> str:
        return repr(self.sequence)

    def _repeated(self, leaf: Any) -> spaces.Box:
        row: Any = leaf if isinstance(leaf, spaces.Box) else batch_space(leaf, 1)
        if isinstance(row, spaces.MultiDiscrete):
            row = spaces.Box(row.start, row.start + row.nvec - 1, dtype=leaf.dtype)
        bounds = np.minimum(row.low, 0), np.maximum(row.high, 0)
        low, high = (
            np.broadcast_to(x, (self.size, *leaf.shape)).astype(leaf.dtype) for x in bounds
        )
        return spaces.Box(low, high, dtype=leaf.dtype)


def padded_space(space: Space, size: int = 0) -> Space:
    """Return the space with a `PaddedSet` for each Sequence. A size of 0 is the largest."""

    def padded(part: Space) -> Space:
        if isinstance(part, spaces.Sequence) and not describe_unsupported(part.feature_space, ()):
            return PaddedSet(part, size or MAX_SET_SIZE)
        return part

    return _mapped(plain_space(space), padded)


def plain_space(space: Space) -> Space:
    """Undo `padded_space`."""
    return _mapped(space, lambda part: part.sequence if isinstance(part, PaddedSet) else part)


def _mapped(space: Space, change: Callable[[Space], Space]) -> Space:
    """Apply `change` to each leaf or set of a space. If none changes, return the same space."""
    parts = parts_of(space)
    if not parts or isinstance(space, PaddedSet):
        return change(space)
    changed = {key: _mapped(part, change) for key, part in parts.items()}
    if all(changed[key] is part for key, part in parts.items()):
        return space
    is_dict = isinstance(space, spaces.Dict)
    return spaces.Dict(list(changed.items())) if is_dict else spaces.Tuple(changed.values())


def leaf_spaces(space: Space) -> list[Any]:
    """Return the spaces inside any Dicts and Tuples, depth first."""
    if isinstance(space, spaces.Dict):
        return [leaf for part in space.values() for leaf in leaf_spaces(part)]
    if isinstance(space, spaces.Tuple):
        return [leaf for part in space for leaf in leaf_spaces(part)]
    return [space]


def parts_of(space: Space) -> dict[Any, Space]:
    """Return a Dict's spaces by key, or a Tuple's by index. Any other space gives {}."""
    if isinstance(space, spaces.Dict):
        return space.spaces
    return dict(enumerate(space)) if isinstance(space, spaces.Tuple) else {}


def leaf_paths(space: Space) -> list[KeyPath]:
    """Return the path to each of the `leaf_spaces`."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [()]
    return [(key, *path) for key, part in parts_of(space).items() for path in leaf_paths(part)]


def path_text(path: KeyPath) -> str:
    """Return a path as Python's subscripts, such as `['arm'][0]`."""
    return "".join(f"[{key!r}]" for key in path)


def leaf_index_of(space: Space, key: str) -> int | None:
    """Return the index of the first leaf under `key`, or None unless `space` is a Dict with it."""
    if not isinstance(space, spaces.Dict) or key not in space.spaces:
        return None
    earlier = list(space.values())[: list(space).index(key)]
    return sum(len(leaf_spaces(part)) for part in earlier)


def short_repr(space: Space) -> str:
    """Return the space's `repr` on one short line, for a message."""
    return " ".join(repr(space).split())[:300]


def leaf_bytes(leaves: Sequence[Any]) -> list[int]:
    """Return the bytes that one value takes, for each of these leaf spaces."""
    return [math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves]


def category_counts(space: Space) -> np.ndarray:
    """Return the number of categories in each entry of a (Multi)Discrete. Other spaces give []."""
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().astype(np.int64)
    return np.array([space.n] if isinstance(space, spaces.Discrete) else [], np.int64)


def mask_size(actions: Space) -> int:
    """Return how many flags a mask over these actions has, or 0 if they cannot be masked."""
    return int(category_counts(actions).sum())


def blank_value(leaf: Any) -> np.ndarray:
    """Return a filler value for a leaf space: 0, or the nearest that the space allows."""
    if isinstance(leaf, spaces.Box):
        return np.zeros(leaf.shape, leaf.dtype).clip(leaf.low, leaf.high)
    return np.full(leaf.shape, getattr(leaf, "start", 0), leaf.dtype)


def flatten(space: Space, tree: Any) -> list[Any]:
    """Return the leaves of one value, or of a batch of values."""
    if type(space) is spaces.Box:  # the usual case; isinstance is slow on abstract classes
        return [tree]
    if isinstance(space, spaces.Dict):
        return [leaf for key, part in space.items() for leaf in flatten(part, tree[key])]
    if isinstance(space, spaces.Tuple):
        return [leaf for i, part in enumerate(space) for leaf in flatten(part, tree[i])]
    return [tree]


def unflatten(space: Space, leaves: Iterator[Any]) -> Any:
    """Rebuild one value, or a batch of values, from its leaves. This undoes `flatten`."""
    if space.shape is not None:  # a leaf
        return next(leaves)
    if isinstance(space, spaces.Dict):
        return {key: unflatten(part, leaves) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(unflatten(part, leaves) for part in space)
    return next(leaves)


def sample_leaves(
    leaves: Sequence[Any], shape: tuple[int, ...], rng: np.random.Generator
) -> Leaves:
    """Return random values of each leaf's space, with `shape` before their own axes."""
    arrays = []
    for space in deepcopy(leaves):
        space.seed(int(rng.integers(2**31)))
        with np.errstate(all="ignore"):
            leaf = np.array([space.sample() for _ in range(math.prod(shape))], space.dtype)
        leaf = leaf.clip(-10, 10) if leaf.dtype.kind == "f" else leaf  # bounds may be huge
        arrays.append(leaf.reshape(*shape, *space.shape))
    return tuple(arrays)


def batch_of_one(space: Space, value: Any) -> Any:
    """Return one value of the space as a batch of size 1."""
    leaves = zip(flatten(space, value), leaf_spaces(space), strict=True)
    return unflatten(space, (np.array([leaf], leaf_space.dtype) for leaf, leaf_space in leaves))


def first_of(batch: Any) -> Any:
    """Return the first value in a batch."""
    if isinstance(batch, dict):
        return {key: first_of(part) for key, part in batch.items()}
    return tuple(map(first_of, batch)) if isinstance(batch, tuple) else batch[0]


def space_to_data(space: Space) -> dict[str, Any]:
    """Describe a space in terms that both msgpack and strict JSON can hold."""
    if problem := describe_unsupported(space, ()):
        raise RollcastError(
            f"{problem} Use Box, Discrete, MultiDiscrete or MultiBinary, or a non-empty Dict (with "
            "string keys) or Tuple of them. The observation of a single player may also have "
            "Sequences of those. A wrapper in environment.wrappers or --wrapper can convert it."
        )
    if isinstance(space, PaddedSet):
        element = space_to_data(space.sequence.feature_space)
        return {"type": "Sequence", "space": element, "stack": space.sequence.stack}
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [[k, space_to_data(part)] for k, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [space_to_data(part) for part in space]}
    array = {"dtype": np.dtype(space.dtype).str, "shape": [int(size) for size in space.shape or ()]}
    match space:
        case spaces.Box():
            bounds = {"low": _pack_bound(space.low), "high": _pack_bound(space.high)}
            return {"type": "Box", **array, **bounds}
        case spaces.Discrete():
            return {"type": "Discrete", **array, "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            bounds = {"n": _pack_bound(space.nvec), "start": _pack_bound(space.start)}
            return {"type": "MultiDiscrete", **array, **bounds}
    return {"type": "MultiBinary", **array}


def describe_unsupported(space: Space, path: KeyPath) -> str:
    """Return a sentence on the first part of a space that is not supported, or "" if all are."""
    parts = parts_of(space)
    if parts and (isinstance(space, spaces.Tuple) or all(type(key) is str for key in parts)):
        problems = (describe_unsupported(part, (*path, key)) for key, part in parts.items())
        return next(filter(None, problems), "")
    if isinstance(space, _LEAF_TYPES) and space.dtype is not None and space.dtype.str in DTYPES:
        return ""
    where = f" at {path_text(path)}" if path else ""
    return f"The space {short_repr(space)}{where} is not supported."


def space_from_data(data: Any, takes_sets: bool = False) -> Space:
    """Rebuild a space from `space_to_data`. Raise ProtocolError if it is malformed or too large."""
    try:
        sizes = list(_leaf_sizes(data, takes_sets))
        if len(sizes) > MAX_LEAVES or sum(sizes) > MAX_ELEMENTS:
            raise ProtocolError(
                f"A space of {sum(sizes):,} numbers in {len(sizes)} arrays is over the limit of "
                f"{MAX_ELEMENTS:,} in {MAX_LEAVES}. A Sequence counts as {MAX_SET_SIZE:,} "
                "elements. Make it smaller with a wrapper."
            )
        return _build(data)
    except (LookupError, TypeError, ValueError, AssertionError, OverflowError, RecursionError) as e:
        raise ProtocolError(f"A space is described wrongly: {e!r:.200}") from None


def _leaf_sizes(data: dict[str, Any], takes_sets: bool) -> Iterator[int]:
    if data["type"] in ("Dict", "Tuple"):
        for part in data["spaces"]:
            yield from _leaf_sizes(part[1] if data["type"] == "Dict" else part, takes_sets)
    elif data["type"] == "Sequence":
        if not takes_sets:
            raise ValueError("a Sequence cannot be in an action, a game or another Sequence")
        yield from (1, *(MAX_SET_SIZE * size for size in _leaf_sizes(data["space"], False)))
    elif is_shape(data["shape"]):
        yield math.prod(data["shape"])
    else:
        raise ValueError(f"the shape {data['shape']} is invalid or too large")


def _build(data: dict[str, Any]) -> Space:
    if data["type"] == "Dict":
        return spaces.Dict([(key, _build(part)) for key, part in data["spaces"]])
    if data["type"] == "Tuple":
        return spaces.Tuple(map(_build, data["spaces"]))
    if data["type"] == "Sequence":
        return padded_space(spaces.Sequence(_build(data["space"]), stack=data["stack"] is True))
    dtype: Any = DTYPES[data["dtype"]]
    shape = tuple(data["shape"])

    def unpack_bound(key: str, unbounded: float = math.nan) -> np.ndarray:
        values = data[key] if type(data[key]) is list else [data[key]]
        array = np.array([unbounded if value is None else value for value in values], dtype)
        return array.reshape(shape) if len(values) != 1 else np.full(shape, array[0])

    match data["type"]:
        case "Box":
            return spaces.Box(
                unpack_bound("low", -math.inf), unpack_bound("high", math.inf), shape, dtype
            )
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"], dtype=dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(unpack_bound("n"), dtype, start=unpack_bound("start"))
        case "MultiBinary":
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    raise ValueError(f"unknown type {data['type']}")


def _pack_bound(bound: np.ndarray) -> Any:
    """Return a bound as one number if it is uniform, or else as a flat list. None is infinite."""
    flat = bound.ravel()
    uniform = flat.size > 0 and (flat == flat[0]).all()
    values = [None if math.isinf(x) else x for x in (flat[:1] if uniform else flat).tolist()]
    return values[0] if uniform else values
