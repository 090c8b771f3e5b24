"""For an interpreter that has old `gym`, and neither Gymnasium nor Rollcast."""

import os

import gym


class Crashing(gym.Wrapper):
    """Ends its process once, on its 50th step."""

    def __init__(self, marker):
        super().__init__(gym.make("CartPole-v1"))
        self.marker = marker
        self.steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 50 and not os.path.exists(self.marker):  # noqa: PTH110
            os.mkdir(self.marker)  # noqa: PTH102
            os._exit(3)
        return self.env.step(action)
