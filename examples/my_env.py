"""An environment of your own: rollcast train environment.id=examples/my_env.py:Corridor"""

from typing import Any

import gymnasium as gym
import numpy as np


class Corridor(gym.Env):
    """Walk to the right-hand end. Every step costs 1."""

    def __init__(self, length: int = 8) -> None:  # from environment.kwargs.length
        self.observation_space = gym.spaces.Box(0, 1, (1,))
        self.action_space = gym.spaces.Discrete(2)
        self._length = length

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._position = 0
        self._steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        self._position = max(0, self._position + (1 if action else -1))
        self._steps += 1
        terminated = self._position == self._length
        truncated = self._steps == 100
        return self._observe(), -1.0, terminated, truncated, {}

    def _observe(self) -> np.ndarray:
        return np.array([self._position / self._length], np.float32)
