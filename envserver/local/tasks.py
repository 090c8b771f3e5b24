"""Tasks: what an environment is told to do at each reset, as `options["task"]`.

An environment may name sets of its tasks in a `task_sets` mapping. Only their sizes leave it.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import gymnasium as gym

from rollcast.runtime.errors import RollcastError, suggest
from rollcast.runtime.seeding import stream


def task_sets_of(env: gym.Env) -> Mapping[str, Sequence[Any]]:
    return env.get_wrapper_attr("task_sets") if env.has_wrapper_attr("task_sets") else {}


def matching(wanted: Sequence[str | int], sets: Mapping[str, Any]) -> list[str | int]:
    """Return the sets that some names or patterns mean. With no sets, each name is a task."""
    if not sets:
        return list(wanted)
    found: dict[str | int, None] = {}
    for pattern in map(str, wanted):
        if not (names := [name for name in sets if name == pattern or fnmatchcase(name, pattern)]):
            raise RollcastError(
                f"The environment has no task set {pattern!r:.80}. {suggest(pattern, sets)}"
            )
        found |= dict.fromkeys(names)
    return list(found)


def list_tasks(env: gym.Env, wanted: Sequence[str | int]) -> list[Any]:
    sets = task_sets_of(env)
    names = matching(wanted, sets)
    if not (tasks := [task for name in names for task in sets[str(name)]] if sets else names):
        raise RollcastError(f"There is no task in {wanted}. Name a set that has some.")
    return tasks


class TaskWrapper(gym.Wrapper):
    """Plays the tasks at the places in `turn`, over and over, or else draws them by the seed."""

    def __init__(self, env: gym.Env, tasks: Sequence[Any], turn: Sequence[int]) -> None:
        super().__init__(env)
        if turn and max(turn) >= len(tasks):
            raise RollcastError(f"There are {len(tasks)} tasks, so none is at place {max(turn)}.")
        self._tasks = tasks
        self._turn = turn
        self._places = self._order(0)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self._places = self._order(seed)
        self._task = self._tasks[next(self._places)]
        return self.env.reset(seed=seed, options={**(options or {}), "task": self._task})

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = {"task": str(self._task), **info}
        return observation, reward, terminated, truncated, info

    def _order(self, seed: int) -> Iterator[int]:
        if self._turn:
            return itertools.cycle(self._turn)
        rng = stream(seed, "tasks")
        return (int(rng.integers(len(self._tasks))) for _ in itertools.count())
