"""Steps ordinary Gymnasium environments one after another, as one batch."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast.envserver.games.lookup import roles_of
from rollcast.envserver.hindsight import is_goal_env
from rollcast.envserver.local.closing import close_env
from rollcast.envserver.local.observations import BadValueError, ObservationReader
from rollcast.envserver.local.render import Frames, render
from rollcast.envserver.local.tasks import task_sets_of
from rollcast.envserver.recovery.journal import Journal
from rollcast.envserver.recovery.recorded_env import RecordedEnv
from rollcast.proto.spaces import Leaves, leaf_spaces, unflatten
from rollcast.proto.step_options import StepOptions
from rollcast.proto.steps import Step
from rollcast.runtime.errors import RollcastError

NUMBERS = (float, int, np.integer, np.floating, np.bool_)
_LARGE_ARRAY_SIZE = 2048
"""The size above which a leaf is rounded as it arrives, and not with the whole batch."""


class ScalarBatch:
    """A group's environments as a list of `gym.Env`.

    Each observation is copied at once, since an environment may reuse its array. It is copied
    into a dtype that holds it unchanged, and the whole batch is then cast to the space's.
    """

    def __init__(
        self, envs: Sequence[gym.Env], step_options: StepOptions, seeded: bool = False
    ) -> None:
        """Batch `envs`. If `seeded`, the process's global generators may be swapped."""
        self.envs = envs
        self._stepped: Sequence[Any] = envs
        self._step_options = step_options
        self.reset_options: dict | None = None
        self._awaiting_reset: set[int] = set()
        """With `next_step`, the environments that the next step will reset."""
        self.task_sets = {name: len(tasks) for name, tasks in task_sets_of(envs[0]).items()}
        self.is_goal_env = is_goal_env(envs[0])
        self.roles = roles_of(envs[0])
        self.action_space = envs[0].action_space
        self.reader = ObservationReader(
            envs[0].observation_space, self.action_space, step_options.max_set_size
        )
        self.metadata = envs[0].metadata
        self._discrete = [
            isinstance(x, gym.spaces.Discrete) for x in leaf_spaces(self.action_space)
        ]
        self._is_leaf = leaf_spaces(self.action_space)[0] is self.action_space
        self._layout: list[tuple[tuple[int, ...], np.dtype]] = []
        """The shape of each leaf's batch, and the dtype that its rows are copied into."""
        self._dtypes_held: list[set[np.dtype]] = []
        """For each leaf, the dtypes that the one in `_layout` is known to hold."""
        self._swaps_generators = False
        """Whether a step must go through its `RecordedEnv`. Otherwise only resets do."""
        self.journal: Journal | None = None
        if limit := step_options.recovery_steps:
            self._stepped = [RecordedEnv(env, seeded) for env in envs]
            self.journal = Journal(self._stepped, self.reader, self._split_actions, limit)

    def set_reset_options(self, options: dict | None) -> None:
        self.reset_options = options

    def reset(self, seeds: Sequence[int | None], options: dict | None) -> tuple[Leaves, list[dict]]:
        observation: list[np.ndarray] = []
        infos = []
        self._awaiting_reset = set()
        self._swaps_generators = self.journal is not None
        for index, (env, seed) in enumerate(zip(self._stepped, seeds, strict=True)):
            raw_observation, info = _reset(env, seed, options)
            infos.append(dict(info))
            if index == 0:
                self.reader.look_for_mask(info)
                leaves = self.reader.leaves
                self._layout = [((len(seeds), *leaf.shape), leaf.dtype) for leaf in leaves]
                self._dtypes_held = [{leaf.dtype} for leaf in leaves]
                observation = self._empty_batch()
            self._store(observation, index, raw_observation, info)
        return self.reader.cast(observation), infos

    def step(self, action: Leaves) -> Step:
        # The loop runs for every environment, so it makes as few calls as it can.
        size = len(self.envs)
        observation = self._empty_batch()
        ended: list[int] = []
        final: list[np.ndarray] = []
        rewards: list[float] = []
        terminated = np.zeros(size, bool)
        truncated = np.zeros(size, bool)
        numbers: dict[Any, list[Any]] = {}
        infos: list[dict] = []
        reset_infos: list[dict] = []
        wants_infos = self._step_options.infos
        plain_rows = observation[0]
        plain_dtype = plain_rows.dtype
        plain_shape = self.reader.plain_shape
        if self._swaps_generators:
            self._swaps_generators = any(env.swaps_generators for env in self._stepped)
        envs = self._stepped if self._swaps_generators else self.envs
        for index, env_action in enumerate(self._split_actions(action)):
            if index in self._awaiting_reset:
                self._awaiting_reset.remove(index)
                raw_observation, info = _reset(self._stepped[index], None, self.reset_options)
                result: Any = raw_observation, 0, False, False, info
            else:
                result = envs[index].step(env_action)
            try:
                raw_observation, reward, env_terminated, env_truncated, info = result
                rewards.append(float(reward))  # NumPy alone would take None for NaN
            except (TypeError, ValueError):
                raise RollcastError(
                    "The environment's step must return (observation, reward, terminated, "
                    "truncated, info), as Gymnasium's, with one number for the reward. It "
                    f"returned {result!r:.200}"
                ) from None
            if wants_infos:
                infos.append(_copy_info(info))
            for key, value in info.items():
                if isinstance(value, NUMBERS):
                    if key not in numbers:
                        numbers[key] = [math.nan] * size
                    numbers[key][index] = value
            if env_terminated or env_truncated:
                terminated[index] = env_terminated
                truncated[index] = env_truncated
                if self._step_options.next_step:
                    self._awaiting_reset.add(index)
                else:
                    final = final or self._empty_batch()
                    self._store(final, index, raw_observation, info)
                    ended.append(index)
                    raw_observation, info = _reset(self._stepped[index], None, self.reset_options)
                    reset_infos.append(info)
            if (
                type(raw_observation) is np.ndarray
                and raw_observation.dtype is plain_dtype
                and raw_observation.shape == plain_shape
                and observation[0] is plain_rows
            ):
                plain_rows[index] = raw_observation
            else:
                self._store(observation, index, raw_observation, info)
        last = self.reader.cast([leaf.take(ended, 0) for leaf in final], ended) if ended else ()
        leaves = self.reader.cast(observation)
        columns: dict[str, np.ndarray] = {}
        if numbers:
            table = np.array(list(numbers.values()), np.float64)
            columns = dict(zip(map(str, numbers), table, strict=True))
        return Step(
            leaves, np.array(rewards), terminated, truncated, last, columns, (), infos, reset_infos
        )

    def render(self, envs: Sequence[int], every_frame: bool) -> list[Frames]:
        return [render(self.envs[env], every_frame) for env in envs]

    def close(self) -> None:
        for env in self.envs:
            close_env(env)

    def _empty_batch(self) -> list[np.ndarray]:
        return [np.empty(shape, dtype) for shape, dtype in self._layout]

    def _store(self, batch: list[np.ndarray], env: int, observation: Any, info: dict) -> None:
        if (
            type(observation) is np.ndarray
            and observation.shape == self.reader.plain_shape
            and observation.dtype in self._dtypes_held[0]
            and batch[0].dtype is self._layout[0][1]
        ):
            batch[0][env] = observation
            return
        try:
            leaves = self.reader(observation, info)
        except BadValueError as error:
            error.env = env
            raise
        for index, leaf in enumerate(leaves):
            if leaf.dtype not in self._dtypes_held[index]:
                if leaf.size > _LARGE_ARRAY_SIZE and _store_rounded(batch[index], env, leaf):
                    continue
                self._widen(index, leaf.dtype)
            if batch[index].dtype is not (dtype := self._layout[index][1]):
                with np.errstate(invalid="ignore"):  # the rows still to come hold anything
                    batch[index] = batch[index].astype(dtype)
            batch[index][env] = leaf

    def _widen(self, index: int, given: np.dtype) -> None:
        """Widen a leaf's batch dtype, so that it also holds values of the dtype `given`."""
        shape, dtype = self._layout[index]
        wider = np.promote_types(dtype, given)
        if {dtype.kind, given.kind} == {"i", "u"} and wider.kind == "f":
            wider = np.dtype(np.longdouble)  # float64 would round large integers
        self._layout[index] = shape, wider
        self._dtypes_held[index].add(given)

    def _split_actions(self, action: Leaves) -> Sequence[Any]:
        """Return each environment's action, as a value that it may keep or change."""
        columns: list[Any] = [
            leaf.tolist() if discrete else leaf.copy()
            for discrete, leaf in zip(self._discrete, action, strict=True)
        ]
        if self._is_leaf:
            return columns[0]
        return [unflatten(self.action_space, iter(row)) for row in zip(*columns, strict=True)]


@np.errstate(all="ignore", over="raise")
def _store_rounded(rows: np.ndarray, env: int, leaf: np.ndarray) -> bool:
    """Store a leaf in rows of narrower floats. Return False for other rows, or on an overflow."""
    if rows.dtype.kind != "f" or rows.itemsize >= leaf.itemsize:
        return False
    try:
        rows[env] = leaf
    except FloatingPointError:
        return False
    return True


def _copy_info(info: dict) -> dict:
    """Copy an `info`, deeply only if needed, since that costs as much as a CartPole step."""
    for value in info.values():
        if not isinstance(value, NUMBERS):
            return deepcopy(info)
    return dict(info)


def _reset(env: gym.Env, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
    keywords = {} if options is None else {"options": dict(options)}  # it may pop what it reads
    match env.reset(seed=seed, **keywords):
        case (observation, dict(info)):
            return observation, info
    raise RollcastError("The environment's reset must return (observation, info), as Gymnasium's.")
