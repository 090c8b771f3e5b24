"""Prepares an actor while its rank sets up: loads kernels, and may time the environment."""

import time
import traceback
from contextlib import closing
from statistics import median
from typing import Any

import numpy as np

from rollcast.accel.devices import load_backend
from rollcast.actors.simulator_device import find_simulator_device
from rollcast.envserver.check.random_play import random_action
from rollcast.envserver.local.factory import describe, describe_built_in, make_group
from rollcast.envserver.recipe import Recipe
from rollcast.proto.description import Description
from rollcast.runtime.global_generators import preserved_global_generators
from rollcast.runtime.lifeline import Channel, set_watchdog
from rollcast.runtime.ownership import without_gc_of_imports

CHEAP_STEP_S = 0.003
"""The longest group step that counts as cheap. Serving can add 1 ms on a slow machine."""
_TIMED_STEPS = 5
_MAX_TIMING_S = 0.1


def stand_by(parent: Channel) -> dict[str, Any]:
    """Load the backend, and return the spec that the rank sends once it is ready.

    The rank may first send a `probe`. That is answered with the environment's description and, if
    it has a `group_size`, with whether such a group is cheap to step.
    """
    with without_gc_of_imports():
        load_backend(learns=False)
    message = parent.receive(None)
    if probe := message.get("probe"):
        recipe = Recipe(**probe["recipe"])
        description = describe(recipe)
        parent.send({"description": description.to_data(), "device": find_simulator_device()})
        if size := probe["group_size"]:
            timing = recipe, description, size, probe["step_timeout_s"]
            # A batched simulator stays in the process that has just made it.
            parent.send({"cheap": bool(description.batch) or is_cheap(*timing)})
        message = parent.receive(None)
    return message | {"has_users_code": bool(probe)}


def load_collector(inline: Recipe | None) -> None:
    """Load the kernels that collect a rollout, and those of a built-in inline environment."""
    from rollcast.actors.recording import load_play

    if inline and describe_built_in(inline):
        make_group(inline, 1).close()
        load_play()


def is_cheap(recipe: Recipe, description: Description, size: int, timeout_s: float) -> bool:
    """Return whether a group of `size` steps within `CHEAP_STEP_S`. One that fails does not."""
    try:
        # One environment usually settles it, and a group of a heavy simulator is slow to make.
        one_s = _step_seconds(recipe, description, 1, timeout_s)
        if one_s >= CHEAP_STEP_S or one_s * size < CHEAP_STEP_S:
            return one_s < CHEAP_STEP_S
        return _step_seconds(recipe, description, size, timeout_s) < CHEAP_STEP_S
    except Exception:
        traceback.print_exc()
        return False


@preserved_global_generators()
def _step_seconds(recipe: Recipe, description: Description, size: int, timeout_s: float) -> float:
    """Return the median time of a few random steps. The first, which may compile, is left out."""
    rng = np.random.default_rng(0)
    seeds = list(range(size))
    seconds: list[float] = []
    with closing(make_group(recipe, size, seeds=seeds)) as group:
        try:
            set_watchdog(timeout_s)
            observation = group.reset(seeds)
            while len(seconds) <= _TIMED_STEPS and sum(seconds[1:]) < _MAX_TIMING_S:
                action = random_action(description, observation, rng)
                set_watchdog(timeout_s)
                started = time.perf_counter()
                observation = group.step(action).observation
                seconds.append(time.perf_counter() - started)
        finally:
            set_watchdog(0)
    return median(seconds[1:])
