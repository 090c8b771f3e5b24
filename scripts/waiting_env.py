"""A simulator that only waits, so that scaling can be measured on fewer cores than workers."""

import time

import gymnasium as gym


class Waiting(gym.Wrapper):
    def __init__(self, seconds: float = 0.01) -> None:
        super().__init__(gym.make("CartPole-v1", disable_env_checker=True))
        self._seconds = seconds

    def step(self, action):
        time.sleep(self._seconds)
        return self.env.step(action)
