"""Tasks: what an environment is told to do at each reset, as `options["task"]`.

An environment may name sets of its tasks in a `task_sets` mapping. A server sends only their sizes.
"""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import gymnasium as gym

from rollcast.runtime.errors import RollcastError, suggest
from rollcast.runtime.seeding import stream


def task_sets_of(env: gym.Env) -> Mapping[str, Sequence[Any]]:
    return env.get_wrapper_attr("task_sets") if env.has_wrapper_attr("task_sets") else {}


def match_task_sets(wanted: Sequence[str | int], sets: Mapping[str, Any]) -> list[str | int]:
    """Return the names of the sets that match any pattern in `wanted`.

    If there are no sets, `wanted` holds tasks, and is returned as it is.
    """
    if not sets:
        return list(wanted)
    found: dict[str | int, None] = {}
    for pattern in map(str, wanted):
        names = [name for name in sets if name == pattern or fnmatchcase(name, pattern)]
        if not names:
            raise RollcastError(
                f"The environment has no task set {pattern!r:.80}. {suggest(pattern, sets)}"
            )
        found |= dict.fromkeys(names)
    return list(found)


def list_tasks(env: gym.Env, wanted: Sequence[str | int]) -> list[Any]:
    """Return every task in the environment's sets that match `wanted`."""
    sets = task_sets_of(env)
    names = match_task_sets(wanted, sets)
    tasks = [task for name in names for task in sets[str(name)]] if sets else names
    if not tasks:
        raise RollcastError(f"There is no task in {wanted}. Name a set that has some.")
    return tasks


class TaskWrapper(gym.Wrapper):
    """Gives each episode a task: the next index in `turn` or, with none, a seeded random one."""

    def __init__(self, env: gym.Env, tasks: Sequence[Any], turn: Sequence[int]) -> None:
        super().__init__(env)
        if turn and max(turn) >= len(tasks):
            raise RollcastError(f"There are {len(tasks)} tasks, so none is at place {max(turn)}.")
        self.tasks = tasks
        self._turn = turn
        self._rng = stream(0, "tasks")
        self._episodes = 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self._rng = stream(seed, "tasks")
            self._episodes = 0
        self.task = self.tasks[self._next_index()]
        return self.env.reset(seed=seed, options={**(options or {}), "task": self.task})

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = {"task": str(self.task), **info}
        return observation, reward, terminated, truncated, info

    def _next_index(self) -> int:
        if not self._turn:
            return int(self._rng.integers(len(self.tasks)))
        self._episodes += 1
        return self._turn[(self._episodes - 1) % len(self._turn)]
