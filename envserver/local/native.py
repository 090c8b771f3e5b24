"""Gives native vector environments the episode-end meaning of scalar ones.

A reset happens within the step that ends an episode. Gymnasium's default, a reset on the next
step, would store a step that spans two episodes, so it happens only for a client that asks.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rollcast.envserver.local.observations import ObservationReader
from rollcast.envserver.local.render import Footage, render_vector
from rollcast.proto.spaces import Leaves, batch_of_one, first_of, unflatten
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import Step

_GYMNASIUMS = (SyncVectorEnv, AsyncVectorEnv)

Restart = Callable[[np.ndarray], tuple[Any, dict[str, Any]]]
"""Resets the environments in a mask, and returns what `reset` does. Only those rows are read."""


def as_batch(env: VectorEnv, step_options: StepOptions) -> "NativeBatch | None":
    """Return `env` as a batch, or close it if it has no way to reset when it should."""
    env = _with_safe_endings(env)
    mode = _autoreset_mode(env)
    by_mask = type(env) in _GYMNASIUMS or getattr(env, "takes_reset_mask", False)
    if mode is (AutoresetMode.NEXT_STEP if step_options.next_step else AutoresetMode.SAME_STEP):
        return NativeBatch(env, None, step_options)
    if type(env) is CartPoleVectorEnv:
        return NativeBatch(env, partial(_restart_cartpoles, env), step_options)
    if not step_options.next_step and (mode is AutoresetMode.DISABLED or by_mask):
        return NativeBatch(env, lambda mask: env.reset(options={"reset_mask": mask}), step_options)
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


def _restart_cartpoles(env: Any, mask: np.ndarray) -> tuple[Any, dict[str, Any]]:
    (rows,) = mask.nonzero()
    env.state[:, rows] = env.np_random.uniform(env.low, env.high, (4, len(rows)))
    env.steps[rows] = 0
    env.prev_done.fill(False)
    return env.state.T, {}


class NativeBatch:
    def __init__(self, env: VectorEnv, restart: Restart | None, step_options: StepOptions) -> None:
        self._env = env
        self._restart = restart
        self._step_options = step_options
        self.task_sets: dict[str, int] = {}
        self.metadata = env.metadata
        self.observer = ObservationReader(env.single_observation_space, env.single_action_space)

    def reset(self, seeds: Sequence[Any], options: dict | None) -> tuple[Leaves, list[dict]]:
        """Every vector environment takes one seed to count up from. Not all take a list."""
        counting = None in seeds or list(seeds) == list(range(seeds[0], seeds[0] + len(seeds)))
        seed: Any = list(seeds) if self._step_options.raw and not counting else seeds[0]
        seen, info = self._env.reset(seed=seed, **({} if options is None else {"options": options}))
        self.observer.look_for_mask(info)
        return self._copy(seen, info), self._infos(info)

    def step(self, action: Leaves) -> Step:
        choices = unflatten(self.observer.action_space, map(np.array, action))
        seen, reward, terminated, truncated, info = self._env.step(choices)
        observation = self._copy(seen, info)
        numbers = self._numbers(info)
        reward = np.array(reward, np.float64)
        terminated = np.array(terminated, bool)
        truncated = np.array(truncated, bool)
        ended = terminated | truncated
        (rows,) = ended.nonzero()  # quicker to index by than the mask
        final: Leaves = ()
        infos = self._infos(info)
        restarted = []
        if self._step_options.next_step or not len(rows):
            pass
        elif self._restart is None:
            final = self._final_observation(info, rows)
            restarted = infos
            lasts = self._infos(info.get("final_info", {}))
            infos = [lasts[env] if ended[env] else own for env, own in enumerate(infos)]
            last = self._numbers(info.get("final_info", {}))
            absent = np.nan
            numbers = {
                key: np.where(ended, last.get(key, absent), numbers.get(key, absent))
                for key in numbers | last
            }
        else:
            final = tuple([leaf.take(rows, axis=0) for leaf in observation])
            seen, info = self._restart(ended)
            restarted = self._infos(info)
            starts = self.observer(seen, info, ended.shape)
            for leaf, start in zip(observation, starts, strict=True):
                leaf[rows] = start.take(rows, axis=0)
        restarted = restarted and [restarted[row] for row in rows]
        return Step(
            observation, reward, terminated, truncated, final, numbers, (), infos, restarted
        )

    def render(self, envs: Sequence[int], every_frame: bool) -> list[Footage]:
        return render_vector(self._env, envs)

    def close(self) -> None:
        self._env.close()

    def _infos(self, info: dict[str, Any]) -> list[dict[str, Any]]:
        if not self._step_options.infos:
            return []
        own = {key: x for key, x in info.items() if key not in ("final_obs", "final_info")}
        if own and all(self._is_column(key, value) for key, value in own.items()):
            rows = zip(*(column.tolist() for column in own.values()), strict=True)
            return [dict(zip(own, row, strict=True)) for row in rows]
        return [_info_of(env, own) for env in range(self._env.num_envs)]

    def _is_column(self, key: Any, value: Any) -> bool:
        """Whether it is a number for each environment."""
        return (
            isinstance(value, np.ndarray)
            and value.shape == (self._env.num_envs,)
            and value.dtype.kind in "biuf"
            and not str(key).startswith("_")
            and key != "final_obs"
        )

    def _copy(self, batch: Any, info: dict[str, Any]) -> Leaves:
        return self._typed(self.observer(batch, info, (self._env.num_envs,)))

    def _typed(self, leaves: Iterable[Any]) -> Leaves:
        pairs = zip(leaves, self.observer.leaves, strict=True)
        return tuple([np.array(leaf, space.dtype, order="C") for leaf, space in pairs])

    def _final_observation(self, info: dict[str, Any], rows: np.ndarray) -> Leaves:
        last = info.get("final_info", {})
        finals = [self.observer(info["final_obs"][row], _info_of(row, last)) for row in rows]
        return self._typed(zip(*finals, strict=True))

    def _numbers(self, info: dict[str, Any]) -> dict[str, np.ndarray]:
        return {
            str(key): np.where(info.get(f"_{key}", True), value, np.nan).astype(np.float64)
            for key, value in info.items()
            if self._is_column(key, value)
        }


class SingleEnv(gym.Env):
    """A vector environment of one as a scalar environment, whatever its autoreset mode."""

    def __init__(self, vector: VectorEnv) -> None:
        self._vector = _with_safe_endings(vector)
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self.metadata = {"render_fps": vector.metadata.get("render_fps")}
        self.render_mode = "rgb_array"

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        observation, info = self._vector.reset(seed=seed, options=options)
        return first_of(observation), _info_of(0, info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        batch = batch_of_one(self.action_space, action)
        seen, reward, terminated, truncated, info = self._vector.step(batch)
        if "final_obs" in info and (terminated[0] or truncated[0]):
            seen = info["final_obs"]
            info = info.get("final_info", {})
        return first_of(seen), reward[0], terminated[0], truncated[0], _info_of(0, info)

    def render(self) -> Any:
        return next(iter(render_vector(self._vector, [0])[0]), None)

    def close(self) -> None:
        self._vector.close()


def _info_of(env: int, info: dict[str, Any]) -> dict[str, Any]:
    """A key's twin, with `_` before it, says which environments gave that key."""
    own: dict[str, Any] = {}
    for key, value in info.items():
        if str(key).startswith("_") or (f"_{key}" in info and not info[f"_{key}"][env]):
            continue
        if isinstance(value, dict):
            own[key] = _info_of(env, value)
        elif isinstance(value, np.ndarray) and value.ndim:
            own[key] = value[env].copy() if value.ndim > 1 else value[env]
    return own
