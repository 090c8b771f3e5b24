"""A wrapper that suits MiniGrid's observations to a small CNN."""

from typing import Any

import gymnasium as gym
import numpy as np
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX

_COUNTS = np.array([len(OBJECT_TO_IDX), len(COLOR_TO_IDX), len(STATE_TO_IDX)])
_FIRST_CHANNELS = np.cumsum(_COUNTS) - _COUNTS


class OneHotView(gym.ObservationWrapper):
    """Observes only the agent's view, with a channel for each object, colour and state."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        parts: Any = env.observation_space
        self._shape = (*parts["image"].shape[:2], int(_COUNTS.sum()))
        self.observation_space = gym.spaces.Box(0, 1, self._shape, np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        view = np.zeros(self._shape, np.uint8)
        np.put_along_axis(view, observation["image"] + _FIRST_CHANNELS, 1, axis=2)
        return view
