"""Finds a PettingZoo environment by its module or its registered id."""

import importlib
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from rollcast.proto.description import Role
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.imports import load_module
from rollcast.runtime.installation.extras import require

_MODULE = re.compile(r"\w+(\.\w+)+|\w+_v\d+")
_REGISTERED = re.compile(r"(?P<family>[a-z]\w*)/\w+(-v\d+)?")
_OWN_FAMILIES = "atari", "butterfly", "classic", "sisl"


def is_game(env: Any) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")  # which any game has imported
    return bool(pettingzoo and isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv))


def roles_of(env: Any) -> tuple[Role, ...]:
    """Return a wrapped PettingZoo environment's roles, or () for any other environment."""
    return getattr(env.unwrapped, "rollcast_roles", ())


def find_game(name: str) -> Callable[..., Any] | None:
    """Return the constructor of the PettingZoo environment called `name`, or None."""
    if _MODULE.fullmatch(name):
        return _in_module(name)
    match = _REGISTERED.fullmatch(name)
    return _in_registry(name, match["family"]) if match else None


def require_package_of(module: str) -> None:
    """Raise, with the command that installs it, if the module belongs to a missing extra."""
    if extra := {"mpe2": "mpe", "pettingzoo": "pettingzoo"}.get(module.partition(".")[0]):
        require(extra, module)


def _in_module(name: str) -> Callable[..., Any]:
    require_package_of(name)
    module = load_module(name)
    for factory in ("parallel_env", "env"):
        if callable(getattr(module, factory, None)):
            return getattr(module, factory)
    raise RollcastError(
        f"The module {name} has no `parallel_env` or `env`, as a PettingZoo module does. Say which "
        f"class or function in it makes the environment: {name}:NAME."
    )


def _in_registry(name: str, family: str) -> Callable[..., Any] | None:
    if family == "mpe":
        require("mpe", name)
        importlib.import_module("mpe2")
    elif family in _OWN_FAMILIES:
        require("pettingzoo", name)
    elif "pettingzoo" not in sys.modules:
        return None
    import pettingzoo
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    kinds: tuple[Any, ...] = "parallel", "aec"
    for kind in kinds:
        with suppress(PettingZooRegistryError):
            return partial(pettingzoo.make, kind, pettingzoo.spec(kind, name))
    return None
