"""Environments for the tests of a server's clients."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv


class Stamper(gym.Env):
    """Shows its action. A step makes the file `began`, and fails on action 9."""

    observation_space = spaces.Discrete(10)
    action_space = spaces.Discrete(10)

    def __init__(self, began):
        self.began = Path(began)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.began.touch()
        return action, 1 / (9 - action), False, False, {}


class Scores(VectorEnv):
    """A native vector whose `info` is unmasked columns, as ale-py's is. Action 1 ends an episode.

    After action 2 in any environment, its `info` also has an array for each.
    """

    single_observation_space = spaces.Box(0, 100, (1,))
    single_action_space = spaces.Discrete(3)

    def __init__(self, num_envs, mode):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode(mode)}

    def reset(self, *, seed=None, options=None):
        return np.zeros((self.num_envs, 1), np.float32), {}

    def step(self, actions):
        info = {"lives": actions.astype(np.int32), "half": actions / 2, "idle": actions == 0}
        if 2 in actions:
            info["pair"] = np.stack([actions, actions], axis=1)
        observation = actions.astype(np.float32)[:, None] + 1
        return observation, np.ones(self.num_envs), actions == 1, actions < 0, info
