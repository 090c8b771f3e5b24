"""Turns the arguments of a call from Python into settings, with a name for each piece of code."""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast.experiments.config.files import expand_files
from rollcast.experiments.config.overrides import Settings, flatten, parse
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.imports import register_object

Overrides = Sequence[str | Mapping[str, Any]]
_KEYS_OF_CODE = {
    "environment": "environment.id",
    "environment.id": "environment.id",
    "agent": "agent",
    "agent.name": "agent.name",
    "agent.network": "agent.network",
    "agent.teacher": "agent.teacher",
}


def read_arguments(overrides: Overrides, keys: Mapping[str, Any]) -> Settings:
    """Merge `key=value` texts, mappings and keywords. Only `callbacks` keeps live objects."""
    merged: Settings = {}
    for given in (*overrides, keys):
        merged |= parse([given]) if isinstance(given, str) else flatten(given)
    if (network := merged.pop("network", None)) is not None:
        merged["agent.network"] = network
    settings: Settings = {}
    for key, value in merged.items():
        plain = _plain(value)
        if key in _KEYS_OF_CODE and not isinstance(plain, str | None):
            settings[_KEYS_OF_CODE[key]] = _name(key, value)
        elif key == "environment.wrappers" and plain is not None:
            wrappers = _as_list(plain)
            settings[key] = [x if isinstance(x, str) else _name(key, x) for x in wrappers]
        elif key != "callbacks":
            settings[key] = plain
        elif value is not None:
            settings[key] = _as_list(plain)
    return settings


def settings_for_test(overrides: Overrides, keys: Mapping[str, Any]) -> Settings:
    """Return the settings for a test or an export, from arguments such as `train` takes."""
    settings = read_arguments(overrides, keys)
    settings.pop("callbacks", None)
    if ":" in str(settings.get("agent")):
        settings["agent.name"] = settings.pop("agent")
    return expand_files(settings)


def _name(key: str, code: Any) -> str:
    is_module = hasattr(code, "state_dict") and not isinstance(code, type)  # without loading torch
    if not callable(code) or is_module or isinstance(code, gym.Env):
        raise RollcastError(
            f"{key} is {code!r:.80}, but each process makes its own. Give the class, or a function "
            "that makes one."
        )
    return register_object(code)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _plain(value: Any) -> Any:
    """Turn NumPy values, tuples and paths into what YAML can hold."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    return fspath(value) if isinstance(value, PathLike) else value
