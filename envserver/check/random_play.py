"""Tries an environment with random actions: its speed, its seeds, and its observations' bounds."""

import time
from collections.abc import Sequence
from contextlib import closing
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from rollcast.envserver.local.factory import describe, make_group
from rollcast.envserver.recipe import Recipe
from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves, category_counts

_FOR_S = 2.0
_MOST_STEPS = 2000


class RandomPlayReport(NamedTuple):
    description: Description
    steps: int
    steps_per_second: float
    returns: list[float]
    differs_at: int | None
    """The step at which a second play of the same seed and actions differed. The reset is 0."""
    outside: str


def play_randomly(recipe: Recipe) -> RandomPlayReport:
    description = describe(recipe)
    rng = np.random.default_rng(0)
    actions = list[Leaves]()
    returns = list[float]()
    seconds = 0.0
    with closing(make_group(recipe, 1)) as group:
        seen = group.reset([0])
        outside = outside_its_space(description.observation_leaves, seen)
        prints = [_fingerprint(seen)]
        while seconds < _FOR_S and len(actions) < _MOST_STEPS:
            actions.append(random_action(description, seen, rng))
            started = time.perf_counter()
            step = group.step(actions[-1])
            seconds = seconds + time.perf_counter() - started
            seen = step.observation
            for leaves in filter(None, (seen, step.final_observation)):
                outside = outside or outside_its_space(description.observation_leaves, leaves)
            prints.append(_fingerprint([*seen, *step[1:4]]))
            returns += [total for _, total, _ in step.episodes]
    with closing(make_group(recipe, 1)) as group:
        differs_at = None if _fingerprint(group.reset([0])) == prints[0] else 0
        for number, action in enumerate(actions, start=1):
            if (
                differs_at is None
                and _fingerprint([*(step := group.step(action)).observation, *step[1:4]])
                != prints[number]
            ):
                differs_at = number
    return RandomPlayReport(
        description, len(actions), len(actions) / seconds, returns, differs_at, outside
    )


def random_action(description: Description, seen: Leaves, rng: np.random.Generator) -> Leaves:
    """One for each row of `seen`, among those that its mask allows."""
    rows = len(seen[0])
    action = []
    for space in map(deepcopy, description.action_leaves):
        space.seed(int(rng.integers(2**31)))
        masks: list[Any] = [None] * rows
        if description.mask_leaf is not None:
            edges = np.cumsum(category_counts(space))[:-1]
            flags = (seen[description.mask_leaf].reshape(rows, -1) != 0).astype(np.int8)
            masks = [tuple(np.split(row, edges)) if space.shape else row for row in flags]
        action.append(np.array([space.sample(mask) for mask in masks], space.dtype))
    return tuple(action)


def outside_its_space(spaces: Sequence[Any], leaves: Leaves) -> str:
    """Describe the first value that is, if any."""
    for space, leaf in zip(spaces, leaves, strict=True):
        for value in (value for value in leaf if not space.contains(np.asarray(value))):
            return f"{np.array2string(value, threshold=12)} is not in {space}"
    return ""


def _fingerprint(arrays: Sequence[Any]) -> int:
    return hash(tuple(array.tobytes() for array in arrays))
