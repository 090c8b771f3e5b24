"""A wrapper that makes an endless run mostly sleep, so that it leaves the cores to other tests."""

import time

import gymnasium as gym


class Paced(gym.Wrapper):
    def step(self, action):
        time.sleep(0.005)
        return super().step(action)
