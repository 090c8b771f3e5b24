"""Environments under Gymnasium's normalising wrappers, applied in each way that users do."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

FILE = Path(__file__).resolve()
OFFSET = 1e9


class Level(gym.Env):
    """A level of `offset` plus 10 or 20 holds for an episode, and says which action pays 20."""

    observation_space = gym.spaces.Box(0, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, offset=OFFSET):
        self._offset = offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        self._high = int(self.np_random.integers(2))
        return self._level(), {}

    def step(self, action):
        self._steps += 1
        return self._level(), 20.0 * (action == self._high), self._steps == 2, False, {}

    def _level(self):
        return np.array([self._offset + 10 + 10 * self._high])


def both():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(Level()))


def as_cleanrl():
    env = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(Level()))
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda x: np.clip(x, -10, 10))


class OwnWrapper(gym.Wrapper):
    def __init__(self):
        super().__init__(both())


class OwnSubclass(wrappers.NormalizeReward):
    def __init__(self):
        super().__init__(wrappers.NormalizeObservation(Level()))


def vector_wrappers(num_envs):
    env = wrappers.vector.NormalizeObservation(SyncVectorEnv([Level] * num_envs))
    env = wrappers.vector.ClipReward(wrappers.vector.NormalizeReward(env), -10, 10)
    return wrappers.vector.RecordEpisodeStatistics(env)


def inside_sync(num_envs):
    return SyncVectorEnv([both] * num_envs)


def inside_async(num_envs):
    return AsyncVectorEnv([both] * num_envs)


def frozen():
    env = wrappers.NormalizeObservation(Level())
    env.obs_rms.mean = np.array([OFFSET + 15])
    env.obs_rms.var = np.array([25.0])
    env.update_running_mean = False
    return env


def squashed():
    env = wrappers.NormalizeObservation(Level())
    return wrappers.TransformObservation(env, np.tanh, env.observation_space)


def depth_images():
    space = gym.spaces.Box(0, np.inf, (40, 40), np.float32)
    env = wrappers.TransformObservation(Level(0), lambda x: np.full((40, 40), x, "f4"), space)
    return wrappers.NormalizeObservation(env)


class Shaped(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + observation[0], *rest


class Holder(Level):
    def __init__(self):
        self.inner = wrappers.NormalizeObservation(Level())
