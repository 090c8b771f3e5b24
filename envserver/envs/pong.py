"""Pong with the classic policy-gradient preprocessing, as a wrapper of the unprocessed game."""

from typing import Any

import gymnasium as gym
import numpy as np

_COURT = slice(35, 195, 2), slice(None, None, 2), 0
_BACKGROUND = 0, 109, 144
_UP = 2
_DOWN = 3


class FrameDifferences(gym.Wrapper):
    """Observes the change in the 80x80 court since the last step. Action 1 is up, and 0 down."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-1, 1, (80 * 80,), np.int8)
        self.action_space = gym.spaces.MultiBinary(1)
        self._last = np.zeros(80 * 80, np.int8)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        screen, info = self.env.reset(seed=seed, options=options)
        return np.zeros_like(self._change(screen)), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        screen, reward, terminated, truncated, info = self.env.step(_UP if action[0] else _DOWN)
        return self._change(screen), reward, terminated, truncated, info

    def _change(self, screen: np.ndarray) -> np.ndarray:
        before = self._last
        self._last = np.isin(screen[_COURT], _BACKGROUND, invert=True).astype(np.int8).ravel()
        return self._last - before
