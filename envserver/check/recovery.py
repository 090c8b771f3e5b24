"""Checks whether an environment can be restored exactly after a fault or a resume."""

import time
from contextlib import closing
from typing import NamedTuple

import numpy as np

from rollcast.envserver.check.random_play import shared_random_action, step_fingerprint
from rollcast.envserver.config import EnvironmentConfig
from rollcast.envserver.local.factory import make_group
from rollcast.envserver.recipe import Recipe
from rollcast.envserver.recovery.journal import NOT_REPEATED
from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves
from rollcast.proto.step_options import StepOptions
from rollcast.runtime.global_generators import preserved_global_generators

_MAX_SECONDS = 2.0
_MAX_STEPS = 2000
_STEPS_AFTER = 20
_OPTIONS = StepOptions(recovery_steps=EnvironmentConfig().recovery_steps, idle_steps=True)


class RecoveryReport(NamedTuple):
    problem: str
    """Why the restore was not exact, or ""."""
    episodes: int
    """The number of episodes that had ended before the snapshot."""
    seconds: float = 0.0
    """How long the reset and the restore took."""
    unknown: str = ""
    """Why a run could not be sure of a recovery, or ""."""


@preserved_global_generators()
def try_recovery(recipe: Recipe, description: Description) -> RecoveryReport:
    """Snapshot random play, restore it in a new group, and compare the steps that follow."""
    rng = np.random.default_rng(0)
    seeds = list(range(description.batch or 1))
    with closing(make_group(recipe, len(seeds), _OPTIONS, seeds)) as group:
        observation = group.reset(seeds)
        episodes = 0
        deadline = time.perf_counter() + _MAX_SECONDS
        for _ in range(_MAX_STEPS):
            step = group.step(shared_random_action(description, observation, rng))
            observation = step.observation
            episodes += len(step.episodes)
            if time.perf_counter() > deadline or (episodes >= 3 and rng.random() < 0.2):
                break
        snapshot = group.snapshot()
        later: list[tuple[Leaves, int]] = []
        while len(later) < _STEPS_AFTER and (not later or time.perf_counter() < deadline + 1):
            action = shared_random_action(description, observation, rng)
            step = group.step(action)
            observation = step.observation
            later.append((action, step_fingerprint(step)))
    if not snapshot.data:
        return RecoveryReport(snapshot.problem, episodes)
    with closing(make_group(recipe, len(seeds), _OPTIONS, seeds)) as group:
        started = time.perf_counter()
        group.reset(seeds)
        restoring = group.restore(snapshot.data)
        while not restoring.done:
            restoring = group.restore(None)
        seconds = time.perf_counter() - started
        problem = restoring.mismatch
        if not problem and any(step_fingerprint(group.step(x)) != then for x, then in later):
            problem = NOT_REPEATED
    return RecoveryReport(problem or restoring.doubt, episodes, seconds, restoring.unknown)
