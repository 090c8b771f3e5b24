"""A task and an agent for which the resets and new random streams of a resume change nothing."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast.agents.ppo import PPO


class Walk(gym.Env):
    """Eight steps left or right, always from the same start. It pays the position reached."""

    observation_space = spaces.Box(-8, 8, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.position = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.t += 1
        self.position += 1 if action else -1
        observation = np.array([self.t, self.position], np.float32)
        return observation, float(self.position), self.t == 8, False, {}


class FixedNoisePPO(PPO):
    """Samples its actions with noise that depends only on the step within the episode."""

    def policy(self, backend, weights):
        policy = super().policy(backend, weights)
        act = policy.act

        def act_with_fixed_noise(observation, context):
            context.rng = np.random.default_rng(int(context.age[0]))
            return act(observation, context)

        policy.act = act_with_fixed_noise
        return policy
