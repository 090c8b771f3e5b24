"""Plays an environment at random, to check its speed, its seeding and its observations' bounds."""

import time
from collections.abc import Sequence
from contextlib import closing
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from rollcast.envserver.local.factory import AnyGroup, describe, make_group
from rollcast.envserver.recipe import Recipe
from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves, category_counts
from rollcast.proto.steps import Step
from rollcast.runtime.global_generators import preserved_global_generators

_MAX_SECONDS = 2.0
_MAX_STEPS = 2000


class RandomPlayReport(NamedTuple):
    description: Description
    steps: int
    steps_per_second: float
    returns: list[float]
    differs_at: int | None
    """The step at which a second play of the same seed and actions differed. The reset is 0."""
    uses_global_generators: bool
    """Whether the play repeats only when `random`, `np.random` and torch are seeded too."""
    outside: str
    """A description of the first observation that was outside its space, or ""."""


@preserved_global_generators()
def play_randomly(recipe: Recipe) -> RandomPlayReport:
    """Play one environment at random, then replay the same seed and actions to compare."""
    description = describe(recipe)
    rng = np.random.default_rng(0)
    actions = list[Leaves]()
    returns = list[float]()
    seconds = 0.0
    with closing(make_group(recipe, 1, seeds=[0])) as group:
        observation = group.reset([0])
        outside = describe_out_of_bounds(description.observation_leaves, observation)
        fingerprints = [_fingerprint(observation)]
        while seconds < _MAX_SECONDS and len(actions) < _MAX_STEPS:
            actions.append(random_action(description, observation, rng))
            started = time.perf_counter()
            step = group.step(actions[-1])
            seconds += time.perf_counter() - started
            observation = step.observation
            for leaves in filter(None, (observation, step.final_observation)):
                outside = outside or describe_out_of_bounds(description.observation_leaves, leaves)
            fingerprints.append(step_fingerprint(step))
            returns += [total for _, total, _ in step.episodes]
    differs_at = _first_difference(make_group(recipe, 1), actions, fingerprints)
    uses_globals = False
    if differs_at is not None:
        differs_at = _first_difference(make_group(recipe, 1, seeds=[0]), actions, fingerprints)
        uses_globals = differs_at is None
    speed = len(actions) / seconds
    return RandomPlayReport(
        description, len(actions), speed, returns, differs_at, uses_globals, outside
    )


def random_action(
    description: Description, observation: Leaves, rng: np.random.Generator
) -> Leaves:
    """Return a random action for each row of `observation`, among those that its mask allows."""
    rows = len(observation[0])
    action = []
    for (names, one), layout in zip(description.roles, description.layouts, strict=True):
        by_player = tuple(x.reshape(-1, *x.shape[2:]) for x in observation[layout.observation])
        for leaf in random_action(one, by_player, rng):
            action.append(leaf.reshape(rows, len(names), *leaf.shape[1:]))
    if description.roles:
        return tuple(action)
    for space in map(deepcopy, description.action_leaves):
        space.seed(int(rng.integers(2**31)))
        masks: list[Any] = [None] * rows
        if description.mask_leaf is not None:
            edges = np.cumsum(category_counts(space))[:-1]
            flags = (observation[description.mask_leaf].reshape(rows, -1) != 0).astype(np.int8)
            masks = [tuple(np.split(row, edges)) if space.shape else row for row in flags]
        action.append(np.array([space.sample(mask) for mask in masks], space.dtype))
    return tuple(action)


def describe_out_of_bounds(spaces: Sequence[Any], leaves: Leaves) -> str:
    """Describe the first value that is outside its space. Return "" if all are inside."""
    for space, leaf in zip(spaces, leaves, strict=True):
        for value in leaf:
            if not space.contains(np.asarray(value)):
                return f"{np.array2string(value, threshold=12)} is not in {space}"
    return ""


def _first_difference(
    group: AnyGroup, actions: list[Leaves], fingerprints: list[int]
) -> int | None:
    """Replay the actions, and return the first step whose fingerprint differs, if any."""
    with closing(group):
        if _fingerprint(group.reset([0])) != fingerprints[0]:
            return 0
        for number, action in enumerate(actions, start=1):
            if step_fingerprint(group.step(action)) != fingerprints[number]:
                return number
    return None


def step_fingerprint(step: Step) -> int:
    return _fingerprint([*step.observation, step.reward, step.terminated, step.truncated])


def _fingerprint(arrays: Sequence[Any]) -> int:
    return hash(tuple(array.tobytes() for array in arrays))
