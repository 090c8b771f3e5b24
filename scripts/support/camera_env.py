"""A cheap environment whose images never repeat, in whole or in part, like a noisy camera's."""

import gymnasium as gym
import numpy as np

_SHAPE = 84, 84, 3
_EPISODE_STEPS = 200


class Camera(gym.Env):
    """Rewards the action that the image's first pixel names."""

    observation_space = gym.spaces.Box(0, 255, _SHAPE, np.uint8)
    action_space = gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._capture(), {}

    def step(self, action):
        reward = float(action == self._wanted)
        self._steps += 1
        return self._capture(), reward, False, self._steps == _EPISODE_STEPS, {}

    def _capture(self) -> np.ndarray:
        words = self.np_random.bit_generator.random_raw(np.prod(_SHAPE) // 8)
        image = words.view(np.uint8).reshape(_SHAPE)
        self._wanted = image[0, 0, 0] % self.action_space.n
        return image
