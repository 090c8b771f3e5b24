"""Searches an environment's attributes for random generators, and for values to checksum."""

import itertools
import json
import random
import sys
import zlib
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_PLAIN = int, float, str, np.number, np.bool_
_WATCHERS = (
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.RecordEpisodeStatistics,
    gym.wrappers.RecordVideo,
)
"""Wrappers whose own state never reaches the agent."""
_MAX_VALUES = 2000
_MAX_ITEMS = 64
"""The longest list or dict that is searched. In a longer one, only numbers and texts count."""
_MAX_PLAIN_ITEMS = 100_000
_MAX_ARRAY_BYTES = 1 << 20


def find_generators(env: Any) -> dict[str, Any]:
    """Return the generators in the environment and its wrappers by path, always in one order."""
    return {path: x for path, x in _numbered(_values_in(env)) if isinstance(x, _GENERATORS)}


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def _set_generator_state(generator: Any, state: Any) -> None:
    """Load a `generator_state`, even after JSON has made lists of its tuples and arrays."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        version, words, normal = state
        generator.setstate((version, tuple(words), normal))


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def states_as_json(states: Iterable[Any]) -> str:
    """Encode the generators' states as JSON, since their integers are too large for msgpack."""
    return json.dumps(list(states), default=np.ndarray.tolist)


def save_generators(generators: Iterable[Any]) -> str:
    return states_as_json(map(generator_state, generators))


def load_generators(generators: Iterable[Any], saved: str) -> None:
    """Load the states from `save_generators`. If the counts differ, leave it to the checksums."""
    generators = list(generators)
    states = json.loads(saved)
    if len(generators) == len(states):
        for generator, state in zip(generators, states, strict=True):
            _set_generator_state(generator, state)


def attribute_checksums(env: Any) -> dict[str, int]:
    """Return a checksum of each comparable attribute of the environment, by its path."""
    return {path: checksum(value) for path, value in _numbered(_values_in(env))}


def checksum(value: Any) -> int:
    return zlib.crc32(_as_bytes(value))


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, _GENERATORS):
        state = generator_state(value)
        is_twister = isinstance(state, dict) and "key" in state["state"]
        return _twister_bytes(**state["state"]) if is_twister else repr(state).encode()
    return (hex(value) if isinstance(value, int) else repr(value)).encode()


def _twister_bytes(key: np.ndarray, **position: Any) -> bytes:
    return key.tobytes() + repr(position).encode()  # an array's `repr` is slow


def _numbered(values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Add a number to each repeated path, as from two wrappers of one class."""
    counts = Counter[str]()
    for path, value in values:
        counts[path] += 1
        yield path if counts[path] == 1 else f"{path} (number {counts[path]})", value


def _values_in(env: Any) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each comparable attribute, the shallowest first."""
    queue = deque([(type(env).__name__, env)])
    seen = set()
    for _ in range(_MAX_VALUES):
        if not queue:
            return
        path, value = queue.popleft()
        if isinstance(value, _PLAIN):
            yield path, value
        elif isinstance(value, itertools.count):
            yield path, repr(value)
        elif isinstance(value, np.ndarray):
            if value.dtype.kind in "biuf" and value.nbytes <= _MAX_ARRAY_BYTES:
                yield path, value
        elif isinstance(value, dict | list | tuple | deque | set):
            yield f"len({path})", len(value)
            if len(value) <= _MAX_ITEMS and not isinstance(value, set):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                queue += ((f"{path}[{key}]", x) for key, x in items if isinstance(key, str | int))
            elif len(value) <= _MAX_PLAIN_ITEMS:
                yield path, _plain_items(value)
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, _GENERATORS):
                if not isinstance(value, random.SystemRandom):
                    yield path, value
            elif _is_looked_into(cast(Any, type(value))):
                queue += _attributes_of(path, value)


def _plain_items(container: Any) -> list[Any]:
    items = container.values() if isinstance(container, dict) else container
    plain = [item for item in items if isinstance(item, _PLAIN)]
    return sorted(map(repr, plain)) if isinstance(container, set) else plain


def _attributes_of(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, _WATCHERS):
        attributes = {"env": value.env}
    elif isinstance(value, gym.Space):
        attributes = {"_np_random": attributes.get("_np_random")}
    for name, part in attributes.items():
        if name == "env":  # a wrapped environment goes by its own name
            yield f"{type(part).__name__}", part
        elif name != "metadata":
            yield f"{path}.{name}", part


@cache
def _is_looked_into(kind: type) -> bool:
    """Return whether to search a class's objects. The standard library's are files and such."""
    package = getattr(kind, "__module__", "builtins").partition(".")[0]  # SWIG's types have none
    is_users = package not in sys.stdlib_module_names and not issubclass(kind, type | EnvSpec)
    return is_users or kind is SimpleNamespace
