"""Environments that return what they are given, draw from global generators, or fail to close."""

import random
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

SPACES = {
    "bytes": spaces.Box(0, 255, (2,), np.uint8),
    "floats": spaces.Box(-np.inf, np.inf, (2,)),
    "image": spaces.Box(-np.inf, np.inf, (64, 64)),
    "halves": spaces.Box(-np.inf, np.inf, (2,), np.float16),
    "flags": spaces.Box(0, 1, (2,), np.bool_),
    "hashes": spaces.Box(0, 2**63, (2,), np.uint64),
    "discrete": spaces.Discrete(4),
    "dict": spaces.Dict(arm=spaces.Dict(angle=spaces.Box(0, 9, (2,))), cue=spaces.Discrete(4)),
}
DRAWN_AT_IMPORT = random.random() + np.random.rand()


def zeros(space):
    if isinstance(space, spaces.Dict):
        return {key: zeros(part) for key, part in space.items()}
    return np.zeros(space.shape, space.dtype)


class Returns(gym.Env):
    """Observes zeros, in episodes of two steps.

    If its seed was 1, its observation number `at` is `value`. Number 0 is the first reset's, 2 is
    a final observation, and 3 is that of the reset which follows.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, space, value, at):
        self.observation_space = SPACES[space]
        self.value = value
        self.at = at
        self.observed = -1

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.is_odd = seed == 1
        return self._observe(), {}

    def step(self, action):
        observation = self._observe()
        return observation, 0.0, self.observed % 3 == 2, False, {}

    def _observe(self):
        self.observed += 1
        is_due = self.is_odd and self.observed == self.at
        return self.value if is_due else zeros(self.observation_space)


class ReturnsVector(VectorEnv):
    """A native vector of `Returns`. Unlike Gymnasium's own classes, it casts nothing itself."""

    def __init__(self, num_envs, mode, **kwargs):
        self.num_envs = num_envs
        self.envs = [Returns(**kwargs) for _ in range(num_envs)]
        self.metadata = {"autoreset_mode": AutoresetMode(mode)}
        self.single_observation_space = self.envs[0].observation_space
        self.single_action_space = self.envs[0].action_space

    def reset(self, *, seed=None, options=None):
        seeds = [None if seed is None else seed + n for n in range(self.num_envs)]
        return [env.reset(seed=seed)[0] for env, seed in zip(self.envs, seeds, strict=True)], {}

    def step(self, actions):
        observations, *rest, _ = zip(*(env.step(0) for env in self.envs), strict=True)
        if rest[1][0] and self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
            return self.reset()[0], *rest, {"final_obs": observations}
        return observations, *rest, {}


class Draws(gym.Env):
    """Observes global draws: one from its constructor, and more after `quiet` steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (7,))
    action_space = spaces.Discrete(2)

    def __init__(self, quiet=0, torch=False):
        self.made = 0 if quiet else random.random() + np.random.rand()
        self.quiet = quiet
        self.torch = torch
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        observation = self._observe()
        return observation, float(observation[2] * action), self.steps % 5 == 0, False, {}

    def _observe(self):
        if self.steps < self.quiet:
            return np.zeros(7)
        draws = random.random(), random.gauss(), np.random.rand(), np.random.randn()
        from_torch = sys.modules["torch"].rand(1).item() if self.torch else 0
        return np.array([DRAWN_AT_IMPORT, self.made, *draws, from_torch])


class SeedsNumpy(Draws):
    """Seeds NumPy's global generator itself, as old environments do."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset()


class WillNotClose(Returns):
    """Adds a letter to the file `record` when it is closed, and then raises."""

    def __init__(self, record):
        super().__init__("floats", None, -1)
        self.record = Path(record)

    def close(self):
        with self.record.open("a") as file:
            file.write("x")
        raise OSError("the licence server has gone")


def will_not_close(num_envs, record):
    return SyncVectorEnv([lambda: WillNotClose(record)] * num_envs)
