"""Gives native vector environments the episode-end meaning of scalar ones.

A reset happens within the step that ends an episode. Gymnasium's default, a reset on the next
step, would store a step that spans two episodes, so it is never allowed to happen.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rollcast.envserver.scalar import wrong_shape
from rollcast.proto.spaces import Leaves, flatten, leaf_spaces, unflatten
from rollcast.proto.steps import Step

_GYMNASIUMS = (SyncVectorEnv, AsyncVectorEnv)

Restart = Callable[[np.ndarray], Any]
"""Resets the environments in a mask, and returns a batch whose masked rows are their starts."""


def as_batch(env: VectorEnv) -> "NativeBatch | None":
    """Return `env` as a batch, or close it if it has no way to reset within a step."""
    env = _with_safe_endings(env)
    mode = _autoreset_mode(env)
    if mode is AutoresetMode.SAME_STEP:
        return NativeBatch(env, None)
    if type(env) is CartPoleVectorEnv:
        return NativeBatch(env, partial(_restart_cartpoles, env))
    if mode is AutoresetMode.DISABLED or type(env) in _GYMNASIUMS:
        return NativeBatch(env, lambda mask: env.reset(options={"reset_mask": mask})[0])
    env.close()
    return None


def _with_safe_endings(env: Any) -> VectorEnv:
    """Gymnasium's own same-step mode loses the final observation if the reset reuses its array."""
    if type(env) in _GYMNASIUMS and _autoreset_mode(env) is AutoresetMode.SAME_STEP:
        env.close()
        return type(env)(env.env_fns, autoreset_mode=AutoresetMode.DISABLED)
    return env


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # The attribute comes first: vector environments of one class may share their metadata.
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))


def _restart_cartpoles(env: Any, mask: np.ndarray) -> np.ndarray:
    env.state[:, mask] = env.np_random.uniform(env.low, env.high, (4, np.count_nonzero(mask)))
    env.steps[mask] = 0
    env.prev_done[:] = False
    return env.state.T


class NativeBatch:
    def __init__(self, env: VectorEnv, restart: Restart | None) -> None:
        self._env = env
        self._restart = restart
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self._leaves = leaf_spaces(self.observation_space)

    def reset(self, seeds: Sequence[int]) -> Leaves:
        return self._copy(self._env.reset(seed=seeds[0])[0])

    def step(self, action: Leaves) -> Step:
        choices = unflatten(self.action_space, (leaf.copy() for leaf in action))
        seen, reward, terminated, truncated, info = self._env.step(choices)
        observation, numbers = self._copy(seen), self._numbers(info)
        reward = np.array(reward, np.float64)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        ended = terminated | truncated
        final: Leaves = ()
        if not ended.any():
            pass
        elif self._restart is None:
            final = self._final_observation(info, ended)
            last, absent = self._numbers(info.get("final_info", {})), np.nan
            numbers = {
                key: np.where(ended, last.get(key, absent), numbers.get(key, absent))
                for key in numbers | last
            }
        else:
            final = tuple(leaf[ended] for leaf in observation)
            for leaf, start in zip(observation, self._copy(self._restart(ended)), strict=True):
                leaf[ended] = start[ended]
        return Step(observation, reward, terminated, truncated, final, numbers)

    def close(self) -> None:
        self._env.close()

    def _copy(self, batch: Any) -> Leaves:
        return self._checked(flatten(self.observation_space, batch), self._env.num_envs)

    def _checked(self, leaves: Sequence[Any], rows: int) -> Leaves:
        copies = []
        for leaf, space in zip(leaves, self._leaves, strict=True):
            copies.append(np.array(leaf, space.dtype, order="C"))
            if copies[-1].shape != (rows, *space.shape):
                raise wrong_shape(copies[-1].shape, (rows, *space.shape))
        return tuple(copies)

    def _final_observation(self, info: dict[str, Any], ended: np.ndarray) -> Leaves:
        rows = [flatten(self.observation_space, last) for last in info["final_obs"][ended]]
        return self._checked(list(zip(*rows, strict=True)), len(rows))

    def _numbers(self, info: dict[str, Any]) -> dict[str, np.ndarray]:
        return {
            str(key): np.where(info.get(f"_{key}", True), value, np.nan).astype(np.float64)
            for key, value in info.items()
            if isinstance(value, np.ndarray)
            and value.shape == (self._env.num_envs,)
            and value.dtype.kind in "biuf"
            and not str(key).startswith("_")
            and key != "final_obs"
        }


class SingleEnv(gym.Env):
    """A vector environment of one as a scalar environment, whatever its autoreset mode."""

    def __init__(self, vector: VectorEnv) -> None:
        self._vector = _with_safe_endings(vector)
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        observation, info = self._vector.reset(seed=seed, options=options)
        return _first(observation), _first_info(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        leaves = zip(
            flatten(self.action_space, action), leaf_spaces(self.action_space), strict=True
        )
        batch = unflatten(self.action_space, (np.array([x], space.dtype) for x, space in leaves))
        seen, reward, terminated, truncated, info = self._vector.step(batch)
        if "final_obs" in info and (terminated[0] or truncated[0]):
            seen, info = info["final_obs"], info.get("final_info", {})
        return _first(seen), reward[0], terminated[0], truncated[0], _first_info(info)

    def close(self) -> None:
        self._vector.close()


def _first(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {key: _first(part) for key, part in batch.items()}
    return tuple(map(_first, batch)) if isinstance(batch, tuple) else batch[0]


def _first_info(info: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value[0]
        for key, value in info.items()
        if isinstance(value, np.ndarray) and value.ndim and not str(key).startswith("_")
    }
