"""A simulator that only waits, so that scaling can be measured on fewer cores than workers."""

import time

import gymnasium as gym
import numpy as np


class Waiting(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (4,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, seconds: float = 0.01) -> None:
        self._seconds = seconds
        self._observation = np.zeros(4, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._observation, {}

    def step(self, action):
        time.sleep(self._seconds)
        self._steps += 1
        return self._observation, float(action), False, self._steps == 200, {}
