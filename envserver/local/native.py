"""Steps a native vector environment, with episode ends that mean the same as a scalar one's.

A reset happens within the step that ends an episode. Gymnasium's default, a reset on the next
step, would store a step that spans two episodes, so it happens only for a client that asks.
Under `idle_steps`, such a step is flagged, and the actor replaces it.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.envs.classic_control.utils import maybe_parse_reset_bounds
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rollcast.envserver.batched.base import Adapter
from rollcast.envserver.local.closing import close_env
from rollcast.envserver.local.observations import BadValueError, ObservationReader
from rollcast.envserver.local.render import Frames, render_vector
from rollcast.proto.spaces import Leaves, batch_of_one, first_of, unflatten
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import IDLE_KEY, Step
from rollcast.runtime.errors import RollcastError

_GYMNASIUM_VECTORS = (SyncVectorEnv, AsyncVectorEnv)

PartialReset = Callable[[np.ndarray, dict | None], tuple[Any, dict[str, Any]]]
"""Resets the rows in a mask, given options. Only those rows of its result are read."""


def make_native_batch(env: VectorEnv, step_options: StepOptions) -> "NativeBatch | None":
    """Wrap `env` as a batch. Return None if it cannot reset at the required step."""
    env = _with_safe_final_observations(env)
    mode = _autoreset_mode(env)
    takes_mask = type(env) in _GYMNASIUM_VECTORS or getattr(env, "takes_reset_mask", False)
    if mode is (AutoresetMode.NEXT_STEP if step_options.next_step else AutoresetMode.SAME_STEP):
        return NativeBatch(env, None, step_options)
    if type(env) is CartPoleVectorEnv:
        return NativeBatch(env, partial(_reset_cartpoles, env), step_options)
    if not step_options.next_step and (mode is AutoresetMode.DISABLED or takes_mask):
        return NativeBatch(env, partial(_reset_by_mask, env), step_options)
    if step_options.idle_steps and mode is AutoresetMode.NEXT_STEP:
        return NativeBatch(env, None, step_options, idles=True)
    return None


def _with_safe_final_observations(env: Any) -> VectorEnv:
    """Remake Gymnasium's own same-step vector environments with autoreset disabled.

    In same-step mode they lose the final observation if the reset reuses its array.
    """
    if type(env) in _GYMNASIUM_VECTORS and _autoreset_mode(env) is AutoresetMode.SAME_STEP:
        close_env(env)
        return type(env)(env.env_fns, autoreset_mode=AutoresetMode.DISABLED)
    return env


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # The attribute comes first: vector environments of one class may share their metadata.
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))


def _reset_by_mask(env: VectorEnv, mask: np.ndarray, options: dict | None) -> tuple[Any, dict]:
    return env.reset(options={**(options or {}), "reset_mask": mask})


def _reset_cartpoles(env: Any, mask: np.ndarray, options: dict | None) -> tuple[Any, dict]:
    """Reset some of a CartPoleVectorEnv's environments, which its own `reset` cannot do."""
    (rows,) = mask.nonzero()
    low, high = maybe_parse_reset_bounds(options, env.low, env.high)
    env.state[:, rows] = env.np_random.uniform(low, high, (4, len(rows)))
    env.steps[rows] = 0
    env.prev_done.fill(False)
    return env.state.T.astype(np.float32), {}


class NativeBatch:
    """A group's environments as one vector environment.

    `reset_ended` resets those whose episodes end. It is None if the vector does so itself, within
    the step or, if it `idles`, in the next.
    """

    def __init__(
        self,
        env: VectorEnv,
        reset_ended: PartialReset | None,
        step_options: StepOptions,
        idles: bool = False,
    ) -> None:
        self._idle = np.zeros(env.num_envs, bool) if idles else None
        """Which environments the next step will only reset."""
        self._latest: Leaves = ()
        self.vector: Any = env
        self._reset_ended = reset_ended
        self._step_options = step_options
        self._sends_columns = step_options.info_columns and step_options.raw and step_options.infos
        self.reset_options: dict | None = None
        self.task_sets: dict[str, int] = {}
        self.metadata = env.metadata
        self.reader = ObservationReader(
            env.single_observation_space, env.single_action_space, step_options.max_set_size
        )

    def set_reset_options(self, options: dict | None) -> None:
        if options and self._reset_ended is None:
            raise RollcastError(
                f"{type(self.vector.unwrapped).__name__} resets its environments by itself, so "
                "reset options cannot reach them. Use environment.vectorize=scalar (for "
                "`envserver`, --vectorize scalar), or give it AutoresetMode.DISABLED."
            )
        self.reset_options = options

    def reset(self, seeds: Sequence[Any], options: dict | None) -> tuple[Leaves, list[dict]]:
        # Every vector environment takes one seed to count up from, but not all take a list.
        consecutive = None in seeds or list(seeds) == list(range(seeds[0], seeds[0] + len(seeds)))
        seed: Any = list(seeds) if self._step_options.raw and not consecutive else seeds[0]
        keywords = {} if options is None else {"options": dict(options)}
        raw_observation, info = self.vector.reset(seed=seed, **keywords)
        self.reader.look_for_mask(info)
        if self._idle is not None:
            self._idle.fill(False)
        return self._read_observation(raw_observation, info), self._split_infos(info)

    def step(self, action: Leaves) -> Step:
        env_action = unflatten(self.reader.action_space, map(np.array, action))
        before = self._latest
        raw_observation, reward, terminated, truncated, info = self.vector.step(env_action)
        observation = self._read_observation(raw_observation, info)
        reward = np.array(reward, np.float64)
        terminated = np.array(terminated, bool)
        truncated = np.array(truncated, bool)
        columns = self._columns(info) if self._sends_columns else {}
        if columns and (self._step_options.next_step or not (terminated | truncated).any()):
            return Step(observation, reward, terminated, truncated, (), {}, info_columns=columns)
        numbers = self._numeric_info(info)
        if self._idle is not None:
            idle = self._idle
            self._idle = (terminated | truncated) & ~idle
            terminated &= ~idle
            truncated |= idle
            numbers[IDLE_KEY] = idle.astype(np.float64)
        ended = terminated | truncated
        (rows,) = ended.nonzero()  # quicker to index by than the mask
        final: Leaves = ()
        infos = self._split_infos(info)
        reset_infos = []
        if self._step_options.next_step or not len(rows):
            pass
        elif self._idle is not None:
            final = tuple([leaf.take(rows, axis=0) for leaf in observation])
            reset_infos = infos
            if ended.all():  # a whole reset wastes no step
                observation, reset_infos = self.reset([None], None)
        elif self._reset_ended is None:  # the vector has already reset them
            final = self._final_observation(info, rows, before)
            reset_infos = infos
            last_info = info.get("final_info", info if isinstance(self.vector, Adapter) else {})
            final_infos = self._split_infos(last_info)
            infos = [final_infos[env] if ended[env] else own for env, own in enumerate(infos)]
            if last_info is not info:
                last = self._numeric_info(last_info)
                numbers = {
                    key: np.where(ended, last.get(key, np.nan), numbers.get(key, np.nan))
                    for key in numbers | last
                }
        else:
            final = tuple([leaf.take(rows, axis=0) for leaf in observation])
            raw_observation, info = self._reset_ended(ended, self.reset_options)
            reset_infos = self._split_infos(info)
            starts = self.reader(raw_observation, info, ended.shape)
            taken = self.reader.cast([start.take(rows, axis=0) for start in starts], rows)
            for leaf, start in zip(observation, taken, strict=True):
                leaf[rows] = start
        reset_infos = reset_infos and [reset_infos[row] for row in rows]
        return Step(
            observation, reward, terminated, truncated, final, numbers, (), infos, reset_infos
        )

    def render(self, envs: Sequence[int], every_frame: bool) -> list[Frames]:
        return render_vector(self.vector, envs)

    def close(self) -> None:
        close_env(self.vector)

    def _split_infos(self, info: dict[str, Any]) -> list[dict[str, Any]]:
        """Return each environment's own `info`, or [] if the client did not ask for them."""
        if not self._step_options.infos:
            return []
        own = {key: x for key, x in info.items() if key not in ("final_obs", "final_info")}
        if columns := self._columns(own):
            rows = zip(*columns.values(), strict=True)
            return [dict(zip(columns, row, strict=True)) for row in rows]
        return [_info_of(env, own) for env in range(self.vector.num_envs)]

    def _columns(self, info: dict[str, Any]) -> dict[str, list]:
        """Return a vector's `info` as lists of Python numbers, or {} if it holds anything else."""
        columns = {}
        for key, value in info.items():
            if type(key) is not str or not self._is_column(key, value) or value.itemsize > 8:
                return {}
            columns[key] = value.tolist()
        return columns

    def _is_column(self, key: Any, value: Any) -> bool:
        """Return whether an entry of a vector's `info` holds one number for each environment."""
        return (
            isinstance(value, np.ndarray)
            and value.shape == (self.vector.num_envs,)
            and value.dtype.kind in "biuf"
            and not str(key).startswith("_")
            and key != "final_obs"
        )

    def _read_observation(self, batch: Any, info: dict[str, Any]) -> Leaves:
        leaves = self.reader(batch, info, (self.vector.num_envs,))
        self._latest = self.reader.cast(leaves, copy=True)
        return self._latest

    def _final_observation(self, info: dict[str, Any], rows: np.ndarray, before: Leaves) -> Leaves:
        if "final_obs" not in info:  # the one before it has the nearest value
            return tuple([leaf.take(rows, axis=0) for leaf in before])
        if isinstance(self.vector, Adapter) or isinstance(info["final_obs"], dict):
            leaves = self.reader(info["final_obs"], {}, (self.vector.num_envs,))
            return self.reader.cast([leaf.take(rows, axis=0) for leaf in leaves], rows)
        last = info.get("final_info", {})
        finals = []
        for row in rows.tolist():
            try:
                finals.append(self.reader(info["final_obs"][row], _info_of(row, last)))
            except BadValueError as error:
                error.env = row
                raise
        return self.reader.cast(list(map(np.array, zip(*finals, strict=True))), rows)

    def _numeric_info(self, info: dict[str, Any]) -> dict[str, np.ndarray]:
        """Return the numbers in a vector's `info`, with NaN where an environment gave none."""
        return {
            str(key): np.where(info.get(f"_{key}", True), value, np.nan).astype(np.float64)
            for key, value in info.items()
            if self._is_column(key, value)
        }


class SingleEnv(gym.Env):
    """Presents a vector environment of size 1 as a scalar one, whatever its autoreset mode."""

    def __init__(self, vector: VectorEnv) -> None:
        self.vector = _with_safe_final_observations(vector)
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self.metadata = {"render_fps": vector.metadata.get("render_fps")}
        self.render_mode = "rgb_array"
        self._resets_itself = _autoreset_mode(self.vector) is AutoresetMode.SAME_STEP

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        observation, info = self.vector.reset(seed=seed, options=options)
        self._latest = deepcopy(observation)
        return first_of(observation), _info_of(0, info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        batch = batch_of_one(self.action_space, action)
        raw_observation, reward, terminated, truncated, info = self.vector.step(batch)
        if (self._resets_itself or "final_obs" in info) and (terminated[0] or truncated[0]):
            raw_observation = info.get("final_obs", self._latest)
            info = info.get("final_info", {})
        elif self._resets_itself:
            self._latest = deepcopy(raw_observation)
        return first_of(raw_observation), reward[0], terminated[0], truncated[0], _info_of(0, info)

    def render(self) -> Any:
        return next(iter(render_vector(self.vector, [0])[0]), None)

    def close(self) -> None:
        close_env(self.vector)


def _info_of(env: int, info: dict[str, Any]) -> dict[str, Any]:
    """Return one environment's part of a vector's `info`, where `_key` masks the entry `key`."""
    own: dict[str, Any] = {}
    for key, value in info.items():
        if str(key).startswith("_") or (f"_{key}" in info and not info[f"_{key}"][env]):
            continue
        if isinstance(value, dict):
            own[key] = _info_of(env, value)
        elif isinstance(value, np.ndarray) and value.ndim:
            own[key] = value[env].copy() if value.ndim > 1 else value[env]
    return own
