"""Which named parameter lies where in the flat buffer, and whether a checkpoint's still do."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, TypedDict

import numpy as np

Role = Literal["trained", "frozen", "rebuilt"]
"""A frozen parameter is saved among the buffers, unless every process builds it anew."""


class Place(TypedDict):
    start: int
    shape: list[int]
    axes: list[int]
    """The order of its axes in the buffer."""


class Inventory(NamedTuple):
    """What an agent's networks hold when they have just been built."""

    roles: dict[str, Role] = {}
    """Each parameter's, by name."""
    buffers: dict[str, np.ndarray] = {}
    """By their names in a learner's state."""

    def named(self, role: Role) -> list[str]:
        return [name for name, own in self.roles.items() if own == role]


def misplaced(stored: Iterable[str], roles: Mapping[str, Role]) -> str | None:
    """Say why a buffer with these parameters cannot be taken as it is. Renaming does no harm."""
    known = dict.fromkeys(name for name in stored if name in roles)
    if frozen := [name for name in known if roles[name] != "trained"]:
        return f"{frozen[0]} was trained, and is now frozen"
    moved = (x for x, y in zip(known, filter(known.__contains__, roles), strict=True) if x != y)
    return next((f"{name} has changed places" for name in moved), None)


def parameter_at(place: Place, flat: np.ndarray) -> np.ndarray:
    part = flat[place["start"] :][: int(np.prod(place["shape"]))]
    stored = part.reshape([place["shape"][axis] for axis in place["axes"]])
    return stored.transpose(np.argsort(place["axes"]))
