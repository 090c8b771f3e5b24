"""Steps ordinary Gymnasium environments one after another, as one batch."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast.proto.spaces import Leaves, flatten, leaf_spaces, unflatten
from rollcast.proto.steps import Step
from rollcast.runtime.errors import RollcastError

NUMBERS = (int, float, np.integer, np.floating, np.bool_)


def wrong_shape(found: tuple[int, ...], expected: tuple[int, ...]) -> RollcastError:
    return RollcastError(
        f"The environment returned an observation of shape {found}, but its observation_space "
        f"says {expected}. Make the two agree."
    )


class ScalarBatch:
    """Copies each observation at once, since an environment may reuse its array."""

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        self._envs = envs
        self.observation_space = envs[0].observation_space
        self.action_space = envs[0].action_space
        self._leaves = leaf_spaces(self.observation_space)
        self._action_leaves = leaf_spaces(self.action_space)

    def reset(self, seeds: Sequence[int]) -> Leaves:
        observation = self._empty()
        for index, (env, seed) in enumerate(zip(self._envs, seeds, strict=True)):
            self._store(observation, index, _reset(env, seed))
        return observation

    def step(self, action: Leaves) -> Step:
        size = len(self._envs)
        observation, final, ended = self._empty(), self._empty(), 0
        reward = np.empty(size)
        terminated, truncated = np.empty(size, bool), np.empty(size, bool)
        numbers: dict[str, np.ndarray] = {}
        for index, (env, choice) in enumerate(zip(self._envs, self._split(action), strict=True)):
            seen, reward[index], terminal, cut_short, info = env.step(choice)
            terminated[index], truncated[index] = terminal, cut_short
            for key, value in info.items():
                if isinstance(value, NUMBERS):
                    if str(key) not in numbers:
                        numbers[str(key)] = np.full(size, np.nan)
                    numbers[str(key)][index] = value
            if terminal or cut_short:
                self._store(final, ended, seen)
                ended += 1
                seen = _reset(env, None)
            self._store(observation, index, seen)
        final = tuple(leaf[:ended] for leaf in final) if ended else ()
        return Step(observation, reward, terminated, truncated, final, numbers)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _empty(self) -> Leaves:
        return tuple(np.empty((len(self._envs), *s.shape), s.dtype) for s in self._leaves)

    def _store(self, batch: Leaves, index: int, observation: Any) -> None:
        for rows, leaf in zip(batch, flatten(self.observation_space, observation), strict=True):
            leaf = np.asarray(leaf)
            if leaf.shape != rows.shape[1:]:  # assignment alone would broadcast
                raise wrong_shape(leaf.shape, rows.shape[1:])
            rows[index] = leaf

    def _split(self, action: Leaves) -> Sequence[Any]:
        """Return each environment's action, as a value that it may keep or change."""
        columns: list[Any] = [
            leaf.tolist() if isinstance(space, gym.spaces.Discrete) else leaf.copy()
            for space, leaf in zip(self._action_leaves, action, strict=True)
        ]
        if self._action_leaves[0] is self.action_space:
            return columns[0]
        return [unflatten(self.action_space, iter(row)) for row in zip(*columns, strict=True)]


def _reset(env: gym.Env, seed: int | None) -> Any:
    match env.reset(seed=seed):
        case (observation, dict()):
            return observation
    raise RollcastError("The environment's reset must return (observation, info), as Gymnasium's.")
