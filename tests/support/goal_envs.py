"""Goal environments, for hindsight replay."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class BitFlip(gym.Env):
    """An action flips one bit. Every step costs 1 until the bits are the goal's, which ends it."""

    def __init__(self, bits, scale=1.0):
        goal = spaces.Box(0, 1, (bits,))
        self.observation_space = spaces.Dict(achieved_goal=goal, desired_goal=goal)
        self.action_space = spaces.Discrete(bits)
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.action_space.n)).astype(
            "f4"
        )
        self.t = 0
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] = 1 - self.bits[action]  # in place, as some simulators do
        self.t += 1
        reached = self.compute_terminated(self.bits, self.goal, {})
        info = {"is_success": reached, "t": self.t}
        reward = self.scale * self.compute_reward(self.bits, self.goal, info)
        seen = {"achieved_goal": self.bits, "desired_goal": self.goal}
        return seen, reward, reached, self.t == len(self.bits), info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float((achieved_goal != desired_goal).any())

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool((achieved_goal == desired_goal).all())


class Walk(gym.Env):
    """Its place is 100 times the episode's number plus the step's. Rewards need the step's `info`.

    So a replayed step shows where its goal and its reward came from.
    """

    place = spaces.Box(-1, 1e6, (1,))
    observation_space = spaces.Dict(achieved_goal=place, desired_goal=place, length=place)

    def __init__(self, continuous=False, longest=9):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.longest = longest
        self.episode = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode += 1
        self.t = 0
        self.length = int(self.np_random.integers(1, self.longest + 1))
        return self._seen(), {}

    def step(self, action):
        self.t += 1
        seen = self._seen()
        info = {"bonus": self.t / 8}
        reward = self.compute_reward(seen["achieved_goal"], seen["desired_goal"], info)
        return seen, reward, False, self.t == self.length, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -min(20.0, float(abs(achieved_goal - desired_goal)[0])) + info["bonus"]

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(achieved_goal[0] == desired_goal[0])

    def _seen(self):
        place = 100 * self.episode + self.t
        numbers = {"achieved_goal": place, "desired_goal": -1, "length": self.length}
        return {key: np.array([x], np.float32) for key, x in numbers.items()}
