"""Finds state that an agent keeps in Python. A graph would freeze it, and a checkpoint lose it."""

import random
import sys
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Generator, Tensor, nn

from rollcast.runtime.global_generators import GENERATORS_LOCK

_DEPTH = 3
"""How far into nested containers a change is seen."""
_LIBRARIES = {"rollcast", "torch", "gymnasium", "pydantic", *sys.stdlib_module_names}
_TORCHS_OWN = frozenset(vars(nn.Module()))


def python_state(agent: Any, nets: Iterable[nn.Module]) -> dict[str, Any]:
    """Return a summary of each thing that a loss might change, by a name for a message."""
    state = {f"self.{name}": _summary(value) for name, value in vars(agent).items()}
    for number, module in enumerate(inner for net in nets for inner in net.modules()):
        for name, value in (vars(module) | module._buffers).items():
            state[f"{name} of module {number}, a {type(module).__name__}"] = _summary(value)
    return state | _global_generators()


def _global_generators() -> dict[str, Any]:
    with GENERATORS_LOCK:
        numpy_state: Any = np.random.get_state()
        return {
            "the random module": hash(random.getstate()),
            "np.random": (numpy_state[1].tobytes(), numpy_state[2]),
        }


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


def unsaved_state(agent: Any, nets: Iterable[nn.Module]) -> dict[str, Any]:
    """Summarise the values that the agent, its modules and the user's files hold outside torch's.

    Parameters and buffers are left out, since checkpoints have those.
    """
    holders = [agent, *(inner for net in nets for inner in net.modules())]
    classes = {base for x in holders for base in type(x).__mro__ if _is_users(base)}
    by_name = sorted(classes, key=repr)
    files = [sys.modules.get(base.__module__) for base in by_name]
    state = {
        f"{number}.{name}": summary
        for number, holder in enumerate([*holders, *by_name, *files])
        for name, value in getattr(holder, "__dict__", {}).items()
        if name not in _TORCHS_OWN and not name.startswith("__")
        if (summary := _contents(value)) is not None
    }
    return state | (_global_generators() if classes else {})


def _contents(value: Any, depth: int = _DEPTH) -> Any:
    """Return something that changes when the value's numbers do, or None if it holds none."""
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, random.Random | np.random.RandomState):
        return hash(repr(value.__getstate__()))
    if isinstance(value, int | float | np.generic | np.ndarray | np.random.Generator):
        return _summary(value)
    if _is_users(type(value)) and not isinstance(value, nn.Module | type):
        value = getattr(value, "__dict__", value)
    if depth and isinstance(value, dict | list | tuple | set | deque):
        items = value.values() if isinstance(value, dict) else value
        return [_contents(item, depth - 1) for item in items]
    return None


def _is_users(kind: type) -> bool:
    package = getattr(kind, "__module__", "builtins").partition(".")[0]
    return package not in _LIBRARIES
