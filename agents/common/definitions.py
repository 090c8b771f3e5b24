"""Finds what a subclass, a patch or an edit has changed in a built-in agent's definition.

The fused kernels repeat the definitions, so they may stand in only for ones that are unchanged.
"""

import inspect
import zlib
from functools import cache
from pathlib import Path
from typing import Any

from rollcast.agents.common.checksums import CHECKSUMS

_ROOT = Path(__file__).parents[2]
_ACTING = ["act", "acts_with", "distribution", "values", "make_actor", "make_q_network"]
_LEARNING = [
    *("networks", "make_critics", "rewards", "targets", "standardize", "whole_episodes"),
    *("is_due", "target_rate", "target_networks", "value_and_entropy"),
    *("scheduled", "mean_over_ranks", "set_priorities", "stop_if"),
]
_SHARED_BY_ACTING = (
    "accel/pytorch/network.py",
    "agents/common/distributions.py",
    "agents/networks/modules.py",
)
_SHARED_BY_LEARNING = ("agents/common/returns.py",)
_IMPORTS = {"agents/apex.py": "agents/dqn.py", "agents/impala.py": "agents/a2c.py"}
"""The file that holds each of these agents' loss."""


def checksum(file: str) -> int:
    """Return the checksum of one of Rollcast's files, whatever its line ends are."""
    return zlib.crc32((_ROOT / file).read_text("utf-8").encode())


def changed_for_acting(agent: Any) -> str | None:
    """Say what makes the agent act unlike the built-in code, if anything but `networks` does."""
    if agent.config.network:
        return "agent.network is set"
    if any(encoder.module for encoder in agent.features.encoders):
        return f"agent.cnn is {agent.config.cnn}"
    return _first_change(agent, _ACTING, _SHARED_BY_ACTING)


def changed_for_learning(agent: Any) -> str | None:
    """Say what makes the agent learn unlike the built-in agent that it extends, if anything."""
    losses = [name for name in dir(agent) if name == "loss" or name.endswith("_loss")]
    hooks = [name for name in losses if callable(getattr(agent, name))] + _LEARNING
    own_files = [file for x in type(agent).__mro__ if (file := _file_of(x)) in CHECKSUMS]
    imported = [_IMPORTS[file] for file in own_files if file in _IMPORTS]
    files = (*own_files, *imported, *_SHARED_BY_LEARNING)
    return _first_change(agent, hooks, files) or changed_for_acting(agent)


def is_original(agent: Any, name: str) -> bool:
    """Return whether an attribute is as the built-in class that the agent extends wrote it."""
    return _first_change(agent, [name], ()) is None


def is_unedited_in(function: Any, file: str) -> bool:
    """Return whether a function is from this file of Rollcast's, and the file is as it was."""
    return _home_of(function) == file and not _is_edited(file)


def names_used_by(function: Any) -> tuple[str, ...]:
    """Return the global and attribute names in a function's code."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_names if code else ()


def built_in_base(agent: Any) -> type:
    """Return the nearest class of the agent's that the kernels know."""
    return next(base for base in type(agent).__mro__ if _file_of(base) in CHECKSUMS)


def _first_change(agent: Any, names: list[str], files: tuple[str, ...]) -> str | None:
    base = built_in_base(agent)
    for name in names:
        value = inspect.getattr_static(agent, name, None)
        if value is not inspect.getattr_static(base, name, None):
            return f"{type(agent).__name__} defines {name}"
        if callable(value):
            if (file := _home_of(value)) not in CHECKSUMS:
                return f"{base.__name__}.{name} is patched"
            files = (*files, file)
            for used in names_used_by(value):
                function = inspect.unwrap(value).__globals__.get(used)
                if callable(function) and not inspect.isclass(function) and not _home_of(function):
                    return f"{used} is patched"
    return next((f"{file} is edited" for file in files if _is_edited(file)), None)


@cache
def _is_edited(file: str) -> bool:
    return checksum(file) != CHECKSUMS[file]


def _home_of(function: Any) -> str:
    """Return Rollcast's file that defines a function, or "". A decorator copies `__module__`."""
    return _module_file(getattr(function, "__globals__", {}).get("__name__", ""))


def _file_of(owner: type) -> str:
    return _module_file(owner.__module__)


def _module_file(module: str) -> str:
    package, _, inside = module.partition(".")
    return inside.replace(".", "/") + ".py" if package == "rollcast" else ""
