"""A cheap environment whose observation is a Dict of many small arrays, like a robot's sensors."""

import gymnasium as gym
import numpy as np

_WIDTH = 3
_EPISODE_STEPS = 200


class Sensors(gym.Env):
    """Rewards the action that says whether the first reading is positive."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, keys: int) -> None:
        self._names = [f"sensor{number:03}" for number in range(keys)]
        parts = {name: gym.spaces.Box(-1, 1, (_WIDTH,)) for name in self._names}
        self.observation_space = gym.spaces.Dict(parts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._read(), {}

    def step(self, action):
        reward = float(action == self._wanted)
        self._steps += 1
        return self._read(), reward, False, self._steps == _EPISODE_STEPS, {}

    def _read(self) -> dict[str, np.ndarray]:
        readings = self.np_random.random((len(self._names), _WIDTH), np.float32) * 2 - 1
        self._wanted = readings[0, 0] > 0
        return dict(zip(self._names, readings, strict=True))
