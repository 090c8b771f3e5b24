"""Carries a script's Gymnasium registrations to the processes that make its environment."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from rollcast.runtime.imports import SCRIPT


def copy_registry() -> Callable[[], None]:
    """Return a function that registers this process's Gymnasium ids in another process."""
    specs = {}
    for name, spec in gym.registry.items():
        with suppress(Exception):  # the run probably does not use it, and `gym.make` will say if so
            own = {
                key: load_env_creator(entry)
                for key in ("entry_point", "vector_entry_point")
                if isinstance(entry := getattr(spec, key), str) and entry.startswith(SCRIPT)
            }
            specs[name] = cloudpickle.dumps(replace(spec, **own))  # type: ignore[arg-type]
    return partial(_register, specs)


def _register(specs: dict[str, bytes]) -> None:
    # A package that is imported later registers its own ids again.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for name, spec in specs.items():
        with suppress(Exception):
            gym.registry[name] = cloudpickle.loads(spec)
