"""Locates named parameters in the flat buffer, and checks a checkpoint's order against them."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, TypedDict

import numpy as np

Role = Literal["trained", "frozen", "rebuilt"]
"""How a parameter is kept: `frozen` is saved as a buffer, and every process makes `rebuilt`."""


class Place(TypedDict):
    start: int
    shape: list[int]
    axes: list[int]
    """The order of the parameter's axes in the buffer."""


class Inventory(NamedTuple):
    """The parameters and buffers of an agent's newly built networks."""

    roles: dict[str, Role] = {}
    """Each parameter's role, by name."""
    buffers: dict[str, np.ndarray] = {}
    """The initial buffers, by their names in a learner's state."""

    def named(self, role: Role) -> list[str]:
        return [name for name, own in self.roles.items() if own == role]


def misplaced(stored: Iterable[str], roles: Mapping[str, Role]) -> str | None:
    """Return why stored parameters do not fit these roles, or None. Renamed ones still fit."""
    known = dict.fromkeys(name for name in stored if name in roles)
    if frozen := [name for name in known if roles[name] != "trained"]:
        return f"{frozen[0]} was trained, and is now frozen"
    moved = (x for x, y in zip(known, filter(known.__contains__, roles), strict=True) if x != y)
    return next((f"{name} has changed places" for name in moved), None)


def parameter_at(place: Place, flat: np.ndarray) -> np.ndarray:
    part = flat[place["start"] :][: int(np.prod(place["shape"]))]
    stored = part.reshape([place["shape"][axis] for axis in place["axes"]])
    return stored.transpose(np.argsort(place["axes"]))
