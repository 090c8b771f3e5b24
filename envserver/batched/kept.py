"""Keeps a process's batched simulator between groups, since Isaac Lab can start only once.

The one that was made to learn the spaces is thus the one that is trained on.
"""

import atexit
from typing import NamedTuple

from gymnasium.vector import VectorEnv

from rollcast.envserver.batched.tensors import TorchVector
from rollcast.envserver.local.closing import close_env
from rollcast.envserver.recipe import Recipe
from rollcast.runtime.ownership import call_number, undo_on_return


class Kept(NamedTuple):
    vector: VectorEnv
    normalizers: set[str]
    """What the simulator's removed wrappers normalised: "observations", "rewards" or both."""


_idle: dict[str, Kept] = {}


def put_away(recipe: Recipe, kept: Kept, is_unplayed: bool = False) -> None:
    """Keep a vector environment for the next group if it can start afresh, and else close it."""
    if not (is_unplayed or getattr(kept.vector, "outlives_group", False)):
        close_env(kept.vector)
        return
    close_kept()
    _idle[_key(recipe, kept.vector.num_envs)] = kept
    undo_on_return(close_kept)


def take_kept(recipe: Recipe, size: int) -> Kept | None:
    """Return the kept simulator if it fits. Otherwise close it, to make room for another."""
    kept = _idle.pop(_key(recipe, size), None)
    close_kept()
    return kept


def kept_torch_device() -> str:
    """Return the device of the kept simulator's tensors, or "" if there are none."""
    vectors = (kept.vector for kept in _idle.values())
    return next((str(x.device) for x in vectors if isinstance(x, TorchVector)), "")


@atexit.register
def close_kept() -> None:
    while _idle:
        close_env(_idle.popitem()[1].vector)


def _key(recipe: Recipe, size: int) -> str:
    """Return a simulator's cache key. It is new for each library call, which may reload code."""
    settings = recipe.kwargs, recipe.max_episode_steps, recipe.keep_normalizers
    return repr((call_number(), recipe.id, settings, size))
