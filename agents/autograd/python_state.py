"""Finds state that an agent keeps in Python. A graph runs no Python, so it would freeze that."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import nn

_DEPTH = 3
"""How far into nested containers a change is seen."""


def python_state(agent: Any, nets: Iterable[nn.Module]) -> dict[str, Any]:
    """Return a summary of each thing that a loss might change, by a name for a message."""
    state = {f"self.{name}": _summary(value) for name, value in vars(agent).items()}
    for number, module in enumerate(inner for net in nets for inner in net.modules()):
        for name, value in (vars(module) | module._buffers).items():
            state[f"{name} of module {number}, a {type(module).__name__}"] = _summary(value)
    state["the random module"] = hash(random.getstate())
    numpy_state: Any = np.random.get_state()
    state["np.random"] = numpy_state[1].tobytes(), numpy_state[2]
    return state


def first_change(before: dict[str, Any], after: dict[str, Any]) -> str | None:
    """Name something whose value has changed. What was set for the first time does not count."""
    return next((name for name, value in before.items() if after.get(name) != value), None)


def _summary(value: Any, depth: int = _DEPTH) -> Any:
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if depth and isinstance(value, dict | list | tuple | set):
        items = value.values() if isinstance(value, dict) else value
        return [_summary(item, depth - 1) for item in items]
    return id(value)
