"""Relabels a goal environment's episodes with goals that they achieved (Andrychowicz et al., 2017).

This runs beside the environment, wherever that is. So each new reward comes from the environment's
own `compute_reward`, with the step's own `info`.
"""

import math
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast.proto.steps import HINDSIGHT_KEY
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.seeding import stream

MAX_EPISODE_STEPS = 100_000


def is_goal_env(env: gym.Env) -> bool:
    """Return whether `env` has `compute_reward`, and observes two goals of one shape."""
    parts = getattr(env.observation_space, "spaces", None)
    if not (isinstance(parts, dict) and parts.keys() >= {"achieved_goal", "desired_goal"}):
        return False
    shape = parts["desired_goal"].shape
    are_alike = shape is not None and shape == parts["achieved_goal"].shape
    return are_alike and env.has_wrapper_attr("compute_reward")


def goal_steps(strategy: str, length: int, goals: int, rng: np.random.Generator) -> np.ndarray:
    """Return [length, goals] indices: for each step, the steps whose achieved goals relabel it."""
    if strategy == "final":
        return np.full((length, goals), length - 1)
    earliest = np.arange(length)[:, None] if strategy == "future" else 0
    return rng.integers(earliest, length, (length, goals))


class HindsightWrapper(gym.Wrapper):
    """Adds the relabelled episode to the `info` of its last step."""

    def __init__(self, env: gym.Env, strategy: str, goals: int) -> None:
        super().__init__(env)
        if not is_goal_env(env):
            raise RollcastError("This is no goal environment. Leave hindsight out.")
        self._strategy = strategy
        self._goals = goals
        self._rng = stream(0, "hindsight")
        self._compute_reward = env.get_wrapper_attr("compute_reward")
        self._steps: list[tuple[np.ndarray, dict, bool]] = []
        self._disagreements = 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self._rng = stream(seed, "hindsight")
        self._steps = []
        self._disagreements = 0
        return self.env.reset(seed=seed, **({} if options is None else {"options": options}))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        achieved = np.array(observation["achieved_goal"])
        self._steps.append((achieved, deepcopy(info), terminated))
        computed = self._reward(achieved, np.array(observation["desired_goal"]), info)
        self._disagreements += not math.isclose(computed, reward, rel_tol=1e-3, abs_tol=1e-5)
        if terminated or truncated:
            info = {**info, HINDSIGHT_KEY: self._relabelled()}
        elif len(self._steps) >= MAX_EPISODE_STEPS:
            raise RollcastError(
                f"Hindsight needs episodes of at most {MAX_EPISODE_STEPS:,} steps. Set "
                "environment.max_episode_steps."
            )
        return observation, reward, terminated, truncated, info

    def _relabelled(self) -> dict[str, np.ndarray]:
        length = len(self._steps)
        # A few steps may differ, by rounding at a threshold or because the goal has just moved.
        if self._disagreements > max(1, length // 2):
            raise RollcastError(
                f"compute_reward differs from the reward of step in {self._disagreements} of "
                f"{length} steps, so relabelled rewards would be wrong. Make them agree, and give "
                "any wrapper that changes rewards or goals a compute_reward of its own."
            )
        source = goal_steps(self._strategy, length, self._goals, self._rng)
        reward = np.empty(source.shape, np.float32)
        terminated = np.empty(source.shape, bool)
        for t, k in np.ndindex(reward.shape):
            achieved, info, did_terminate = self._steps[t]
            goal = self._steps[source[t, k]][0]
            reward[t, k] = self._reward(achieved, goal, info)
            terminated[t, k] = self._terminates(achieved, goal, info, did_terminate)
        if not np.isfinite(reward).all():
            raise RollcastError("compute_reward gave NaN or infinity for a goal that was achieved.")
        return {"step": source.astype(np.int32), "reward": reward, "terminated": terminated}

    def _reward(self, achieved: np.ndarray, desired: np.ndarray, info: dict) -> float:
        return np.asarray(self._compute_reward(achieved, desired, info), np.float64).item()

    def _terminates(self, achieved: np.ndarray, desired: np.ndarray, info: dict, did: bool) -> bool:
        """Return whether a step ends the episode under a new goal. By default, as it `did`."""
        if not self.env.has_wrapper_attr("compute_terminated"):
            return did
        try:
            return bool(self.env.get_wrapper_attr("compute_terminated")(achieved, desired, info))
        except NotImplementedError:  # as Gymnasium-Robotics' base class leaves it
            return did
