"""An agent whose latest weights can be worse than its recent episodes."""

import gymnasium as gym
import numpy as np

from rollcast.agents import Agent, AgentConfig, Learner, Policy


class Pays(gym.Env):
    """Each episode is two steps, and each pays the action."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), float(action), self.steps == 2, False, {}


class Lapsing(Agent):
    """It plays perfectly, except with the weights of its fourth and fifth updates."""

    Config = AgentConfig

    class Constant(Policy):
        def __init__(self, action):
            self.action = action

        def act(self, observation, context):
            return (np.full(len(context.age), self.action),), {}

    class Counting(Learner):
        def __init__(self):
            self.updates = np.zeros(1, np.float32)

        def update(self, rollouts, steps):
            self.updates += 1
            return {}

        def state(self):
            return {"parameters": self.updates}

        def weights(self):
            return {"parameters": self.updates.copy()}

        def unfinished(self):
            return {}

    def policy(self, backend, weights):
        return self.Constant(int(weights["parameters"][0] not in (4, 5)))

    def learner(self, rank):
        return self.Counting()
