"""Plays an environment at random, to check its speed, its seeding and its observations' bounds."""

import time
from collections.abc import Sequence, Set
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rollcast.envserver.batched.base import Adapter
from rollcast.envserver.check.copies import looks_random
from rollcast.envserver.local.factory import AnyGroup, describe, make_group
from rollcast.envserver.local.group import Group
from rollcast.envserver.local.seeded import SeededGroup
from rollcast.envserver.recipe import Recipe
from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves, category_counts
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import Step
from rollcast.runtime.global_generators import preserved_global_generators

_MAX_SECONDS = 2.0
_MAX_STEPS = 2000
_BATCH = 4
_RESETS = 16
_OPTIONS = StepOptions(idle_steps=True)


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
    sameness: str
    """Which of "copies" and "seeds" give the same episodes though they should not, or ""."""


@preserved_global_generators()
def play_randomly(recipe: Recipe) -> RandomPlayReport:
    """Play one environment or batch at random, then replay the same actions to compare."""
    description = describe(replace(recipe, batch=_BATCH))
    seeds = list(range(description.batch or 1))
    rng = np.random.default_rng(0)
    actions = list[Leaves]()
    returns = list[float]()
    seconds = 0.0
    spaces = description.observation_leaves
    with closing(make_group(recipe, len(seeds), _OPTIONS, seeds)) as group:
        made_with = _generators_of(group)
        if description.batch:  # so that it has compiled, and is as used as in the later plays
            group.step(shared_random_action(description, group.reset(seeds), rng))
        observation = group.reset(seeds)
        outside = describe_out_of_bounds(spaces, observation)
        fingerprints = [_fingerprint(observation)]
        are_copies = len(seeds) > 1 and _rows_are_equal(observation)
        while seconds < _MAX_SECONDS and len(actions) < _MAX_STEPS:
            actions.append(shared_random_action(description, observation, rng))
            started = time.perf_counter()
            step = group.step(actions[-1])
            seconds += time.perf_counter() - started
            observation = step.observation
            for leaves in filter(None, (observation, step.final_observation)):
                outside = outside or describe_out_of_bounds(spaces, [x[:_BATCH] for x in leaves])
            fingerprints.append(step_fingerprint(step))
            are_copies = are_copies and _rows_are_equal([*observation, step.reward])
            returns += [total for _, total, _ in step.episodes]
        drawn = _generators_of(group).items() - made_with.items()
    with closing(make_group(recipe, len(seeds), _OPTIONS)) as group:
        differs_at = _first_difference(group, seeds, actions, fingerprints)
    uses_globals = False
    if differs_at is not None:
        with closing(make_group(recipe, len(seeds), _OPTIONS, seeds)) as group:
            differs_at = _first_difference(group, seeds, actions, fingerprints)
        uses_globals = differs_at is None
    others = [seed + len(seeds) for seed in seeds]
    with closing(make_group(recipe, len(seeds), _OPTIONS, others)) as group:
        ignores_seed = _first_difference(group, others, actions, fingerprints) is None
        is_random = not ignores_seed or _is_random(group, len(seeds), drawn)
    same = [name for name, found in (("copies", are_copies), ("seeds", ignores_seed)) if found]
    speed = len(seeds) * len(actions) / seconds
    sameness = " and ".join(same) if is_random else ""
    return RandomPlayReport(
        description, len(actions), speed, returns, differs_at, uses_globals, outside, sameness
    )


def _is_random(group: AnyGroup, size: int, drawn: Set[tuple[str, int]]) -> bool:
    """Return whether a group has randomness, though two seeds gave it the same episodes.

    `drawn` has the generators that the other play moved. A seeded one would not end alike in both.
    """
    if drawn & _generators_of(group).items():
        return True
    # An adapter seeds the global generators itself, which counts as a draw.
    is_adapted = isinstance(getattr(group, "vector", None), Adapter)
    if isinstance(group, SeededGroup) and group.generators.were_drawn_from and not is_adapted:
        return True
    starts = (group.reset([None] * size) for _ in range(_RESETS))
    return looks_random([np.concatenate([x[0].ravel() for x in start]) for start in starts])


def _generators_of(group: AnyGroup) -> dict[str, int]:
    return group.generator_checksums() if isinstance(group, Group) else {}


def _rows_are_equal(arrays: Sequence[np.ndarray]) -> bool:
    return all((array == array[0]).all() for array in arrays)


def shared_random_action(
    description: Description, observation: Leaves, rng: np.random.Generator
) -> Leaves:
    """Return one random action for all the rows, unless each has its own mask."""
    if description.mask_leaf is not None or description.roles:
        return random_action(description, observation, rng)
    action = random_action(description, tuple(leaf[:1] for leaf in observation), rng)
    return tuple(leaf.repeat(len(observation[0]), axis=0) for leaf in action)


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


def describe_out_of_bounds(spaces: Sequence[Any], leaves: Sequence[np.ndarray]) -> str:
    """Describe the first value that is outside its space. Return "" if all are inside."""
    for space, leaf in zip(spaces, leaves, strict=True):
        for value in leaf:
            if not space.contains(np.asarray(value)):
                return f"{np.array2string(value, threshold=12)} is not in {space}"
    return ""


def _first_difference(
    group: AnyGroup, seeds: list[int], actions: list[Leaves], fingerprints: list[int]
) -> int | None:
    """Replay the actions, and return the first step whose fingerprint differs, if any."""
    if _fingerprint(group.reset(seeds)) != fingerprints[0]:
        return 0
    for number, action in enumerate(actions, start=1):
        if step_fingerprint(group.step(action)) != fingerprints[number]:
            return number
    return None


def step_fingerprint(step: Step) -> int:
    return _fingerprint([*step.observation, step.reward, step.terminated, step.truncated])


def _fingerprint(arrays: Sequence[Any]) -> int:
    return hash(tuple(array.tobytes() for array in arrays))
