"""Steps ordinary Gymnasium environments one after another, as one batch."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast.envserver.local.observations import ObservationReader
from rollcast.envserver.local.render import Footage, render
from rollcast.envserver.local.tasks import task_sets_of
from rollcast.proto.spaces import Leaves, leaf_spaces, unflatten
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import Step
from rollcast.runtime.errors import RollcastError

NUMBERS = (int, float, np.integer, np.floating, np.bool_)


class ScalarBatch:
    """Copies each observation at once, since an environment may reuse its array."""

    def __init__(self, envs: Sequence[gym.Env], step_options: StepOptions) -> None:
        self._envs = envs
        self._step_options = step_options
        self._ended: set[int] = set()
        """Those that the next step will reset."""
        self.task_sets = {name: len(tasks) for name, tasks in task_sets_of(envs[0]).items()}
        self.action_space = envs[0].action_space
        self.observer = ObservationReader(envs[0].observation_space, self.action_space)
        self.metadata = envs[0].metadata
        self._discrete = [
            isinstance(x, gym.spaces.Discrete) for x in leaf_spaces(self.action_space)
        ]
        self._is_leaf = leaf_spaces(self.action_space)[0] is self.action_space

    def reset(self, seeds: Sequence[int | None], options: dict | None) -> tuple[Leaves, list[dict]]:
        observation: Leaves = ()
        infos = []
        self._ended = set()
        for index, (env, seed) in enumerate(zip(self._envs, seeds, strict=True)):
            seen, info = _reset(env, seed, options)
            infos.append(dict(info))
            if index == 0:
                self.observer.look_for_mask(info)
                observation = self._empty()
            self._store(observation, index, seen, info)
        return observation, infos

    def step(self, action: Leaves) -> Step:
        size = len(self._envs)
        observation = self._empty()
        ended = 0
        final: Leaves = ()
        reward = np.empty(size)
        terminated = np.empty(size, bool)
        truncated = np.empty(size, bool)
        numbers: dict[str, np.ndarray] = {}
        infos: list[dict] = []
        reset_infos: list[dict] = []
        for index, (env, choice) in enumerate(zip(self._envs, self._split(action), strict=True)):
            if index in self._ended:
                self._ended.remove(index)
                seen, info = _reset(env)
                reward[index] = 0
                terminal = False
                cut_short = False
            else:
                stepped = env.step(choice)
                try:
                    seen, gain, terminal, cut_short, info = stepped
                    reward[index] = float(gain)  # NumPy alone would take None for NaN
                except (TypeError, ValueError):
                    raise RollcastError(
                        "The environment's step must return (observation, reward, terminated, "
                        "truncated, info), as Gymnasium's, with one number for the reward. It "
                        f"returned {stepped!r:.200}"
                    ) from None
            terminated[index] = terminal
            truncated[index] = cut_short
            if self._step_options.infos:
                infos.append(_snapshot(info))
            for key, value in info.items():
                if isinstance(value, NUMBERS):
                    if str(key) not in numbers:
                        numbers[str(key)] = np.full(size, np.nan)
                    numbers[str(key)][index] = value
            if (terminal or cut_short) and self._step_options.next_step:
                self._ended.add(index)
            elif terminal or cut_short:
                final = final or self._empty()
                self._store(final, ended, seen, info)
                ended += 1
                seen, info = _reset(env)
                reset_infos.append(info)
            self._store(observation, index, seen, info)
        final = tuple(leaf[:ended] for leaf in final)
        return Step(
            observation, reward, terminated, truncated, final, numbers, (), infos, reset_infos
        )

    def render(self, envs: Sequence[int], every_frame: bool) -> list[Footage]:
        return [render(self._envs[env], every_frame) for env in envs]

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _empty(self) -> Leaves:
        return tuple(np.empty((len(self._envs), *s.shape), s.dtype) for s in self.observer.leaves)

    def _store(self, batch: Leaves, index: int, observation: Any, info: dict[str, Any]) -> None:
        if type(observation) is np.ndarray and observation.shape == self.observer.plain_shape:
            batch[0][index] = observation
            return
        for rows, leaf in zip(batch, self.observer(observation, info), strict=True):
            rows[index] = leaf

    def _split(self, action: Leaves) -> Sequence[Any]:
        """Return each environment's action, as a value that it may keep or change."""
        columns: list[Any] = [
            leaf.tolist() if discrete else leaf.copy()
            for discrete, leaf in zip(self._discrete, action, strict=True)
        ]
        if self._is_leaf:
            return columns[0]
        return [unflatten(self.action_space, iter(row)) for row in zip(*columns, strict=True)]


def _snapshot(info: dict) -> dict:
    """A deep copy costs as much as a CartPole's step, and numbers need none."""
    for value in info.values():
        if not isinstance(value, NUMBERS):
            return deepcopy(info)
    return dict(info)


def _reset(env: gym.Env, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
    match env.reset(seed=seed) if options is None else env.reset(seed=seed, options=options):
        case (observation, dict(info)):
            return observation, info
    raise RollcastError("The environment's reset must return (observation, info), as Gymnasium's.")
