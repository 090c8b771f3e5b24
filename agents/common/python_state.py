"""Finds an agent's state in Python, which a recording would freeze and a checkpoint would lose."""

import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any

import numpy as np
from torch import Generator, Tensor, nn, strided

from rollcast.accel.graph.recorder import Obstacle
from rollcast.runtime.global_generators import GENERATORS_LOCK
from rollcast.runtime.ownership import collection_paused

_DEPTH = 3
"""The depth of nested containers to which a change is seen."""
_LIBRARIES = {"rollcast", "torch", "numpy", "gymnasium", "pydantic", "pydantic_core", "sympy"}
_LIBRARIES |= {"mpmath", "mpi4py", "typing_extensions", *sys.stdlib_module_names}
_MADE_UP_MODULES = "namedtuple_", "__editable__"
_NOT_STATE = {*vars(nn.Module()), "config", "_training", "_acting"}
KEEP_IN_TORCH = "Keep it in a buffer and change that in place, or use self.scheduled"


class Dependencies:
    """Tracks the settings and Python values that recorded code may have read."""

    def __init__(self, agent: Any, nets: Iterable[nn.Module]) -> None:
        self.place_of_users_code = ""
        """The `file:line` of the last function of a user's that the code called, if any."""
        self.change: Obstacle | None = None
        """The first change that the recorded code made to such a value."""
        self._agent = agent
        self._config = agent.config
        self._keys_read: set[str] = set()
        self._holders = _holders(agent, nets)
        self._sizes = [len(vars(holder)) for holder in self._holders]
        self._watched: dict[tuple[int, str], tuple[str, Mapping[str, Any], Any]] = {}
        """The label, the dict and the summary of each value, by that dict's id and its key."""

    @property
    def ran_users_code(self) -> bool:
        return bool(self.place_of_users_code)

    def _watch(self, owner: str, values: Mapping[str, Any], names: Any = None) -> None:
        for name in values if names is None else names:
            if (id(values), name) not in self._watched and _holds_data(values[name]):
                label = f"{owner}.{name}".lstrip(".")
                self._watched[id(values), name] = label, values, _summary(values[name])

    def changed_value(self) -> str | None:
        """Return the name of a watched value that has changed, or None."""
        for (_, name), (label, values, summary) in self._watched.items():
            if _summary(values.get(name)) != summary:
                return label
        for holder, size in zip(self._holders, self._sizes, strict=True):
            if len(vars(holder)) != size:
                return f"{_name_of(holder)}.{next(reversed(vars(holder)))}"
        return None

    def fits(self, config: Any) -> bool:
        """Return whether `config` has the same values for the settings that the code read."""
        if config is not self._config:
            if any(getattr(config, key) != getattr(self._config, key) for key in self._keys_read):
                return False
            self._config = config
        return True

    @contextmanager
    def following(self) -> Iterator[None]:
        """Note what the block reads, and the line of users' code at which it changes anything."""
        self.change = None
        generators = _global_generators()
        self._watch_holders()
        place = type(self._agent).__name__
        importing: FrameType | None = None
        libraries: dict[int, Any] = {}

        def look() -> None:
            if self.change:
                return
            if label := self.changed_value():
                self.change = Obstacle(place, f"changes {label} in Python", KEEP_IN_TORCH)
            elif self.ran_users_code and generators != _global_generators():
                fix = "Use torch's random numbers"
                self.change = Obstacle(place, "draws from `random` or `np.random`", fix)

        def trace(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal place, importing
            if id(frame.f_globals) in libraries:  # as for nearly every call, so it comes first
                return None
            if importing:  # an import runs once, and may run any package's hooks
                importing = None if (frame, event) == (importing, "return") else importing
                return None
            if event == "call":
                module = str(frame.f_globals.get("__name__"))
                if module == "importlib._bootstrap":
                    importing = frame
                    return trace
                if module.partition(".")[0] in _LIBRARIES or module.startswith(_MADE_UP_MODULES):
                    libraries[id(frame.f_globals)] = frame.f_globals
                    return None
                self._watch_names_in(frame)
            look()
            place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            return trace

        before = sys.gettrace()
        with collection_paused():  # it would run other code, at any point
            self._agent.config = _NotingReads(self._config, self._keys_read)
            sys.settrace(trace)
            try:
                yield
            finally:
                sys.settrace(before)
                self._agent.config = self._config
        look()

    def _watch_holders(self) -> None:
        self._sizes = [len(vars(holder)) for holder in self._holders]
        for holder in self._holders:
            self._watch(_name_of(holder), vars(holder), _own_names(holder))
            self._watch(_name_of(holder), getattr(holder, "_buffers", {}))

    def _watch_names_in(self, frame: FrameType) -> None:
        code = frame.f_code
        self.place_of_users_code = f"{code.co_filename}:{code.co_firstlineno}"
        names = [name for name in code.co_names if name in frame.f_globals]
        self._watch("", frame.f_globals, names)
        for name in names:
            value = frame.f_globals[name]
            if isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in _LIBRARIES:
                self._watch(name, vars(value), vars(value).keys() & set(code.co_names))


class _NotingReads:
    """A proxy for the settings that notes which keys are read."""

    def __init__(self, config: Any, keys: set[str]) -> None:
        self._noted = config, keys

    def __getattribute__(self, name: str) -> Any:
        config, keys = object.__getattribute__(self, "_noted")
        value = getattr(config, name)
        keys.add(name)
        return value


def unsaved_state(agent: Any, nets: Iterable[nn.Module]) -> dict[str, Any]:
    """Summarise the values that the agent, its modules and the user's files hold outside torch's.

    Parameters and buffers are left out, since checkpoints have those.
    """
    holders = _holders(agent, nets)
    files = [sys.modules.get(x.__module__) for x in holders if isinstance(x, type)]
    state = {
        f"{number}.{name}": _summary(vars(holder)[name], with_contents=True)
        for number, holder in enumerate([*holders, *filter(None, files)])
        for name in _own_names(holder)
        if _holds_data(vars(holder)[name]) and not isinstance(vars(holder)[name], str | None)
    }
    return state | ({"generators": _global_generators()} if files else {})


def _holders(agent: Any, nets: Iterable[nn.Module]) -> list[Any]:
    """Return the agent, its modules, and those of their classes that are users' own."""
    objects = [agent, *(inner for net in nets for inner in net.modules())]
    classes = {base for x in objects for base in type(x).__mro__ if _is_users(base)}
    return [*objects, *sorted(classes, key=repr)]


def _name_of(holder: Any) -> str:
    return (holder if isinstance(holder, type) else type(holder)).__name__


def _own_names(holder: Any) -> list[str]:
    constants = getattr(holder, "__constants__", ())  # such as a layer's sizes
    names = (name for name in vars(holder) if not name.startswith("__"))
    return [name for name in names if name not in _NOT_STATE and name not in constants]


def _global_generators() -> tuple[Any, ...]:
    with GENERATORS_LOCK:
        numpy_state: Any = np.random.get_state()
        return hash(random.getstate()), numpy_state[1].tobytes(), numpy_state[2]


def _holds_data(value: Any) -> bool:
    return _summary(value) is not None


def _summary(value: Any, with_contents: bool = False, depth: int = _DEPTH) -> Any:
    """Return something that changes when the value does, or None if it holds no data.

    A recording reads a tensor anew each time, so only `with_contents` do its numbers count.
    """
    if isinstance(value, int | float | str | np.generic | None):
        return repr(value)
    if isinstance(value, Tensor):
        return (
            id(value),
            with_contents and not value.is_inference() and value._version,
            _address(value),
        )
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, random.Random | np.random.RandomState):
        return hash(repr(value.__getstate__()))
    is_plain_object = type(value).__name__ in ("SimpleNamespace", "Namespace")
    if is_plain_object or (_is_users(type(value)) and not isinstance(value, nn.Module | type)):
        value = {name: getattr(value, name) for name in getattr(value, "__dict__", ())}
    if depth and isinstance(value, dict | list | tuple | set | deque):
        items = value.values() if isinstance(value, dict) else value
        return [_summary(item, with_contents, depth - 1) for item in items]
    return None


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if tensor.layout == strided else 0


def _is_users(kind: type) -> bool:
    return getattr(kind, "__module__", "builtins").partition(".")[0] not in _LIBRARIES
