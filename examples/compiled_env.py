"""A compiled environment: rollcast train environment.id=examples/compiled_env.py:WindyCorridor"""

import numpy as np
from gymnasium import spaces
from numba import njit

from rollcast.envserver import CompiledEnv


class WindyCorridor(CompiledEnv):
    """Walk to the right-hand end, in gusts of wind. Every step costs 1."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)
    state_size = 1  # the position, from 0 to 1
    max_episode_steps = 100
    reset_defaults = {"furthest_start": 0.1}

    def __init__(self, stride: float = 0.125, wind: float = 0.02) -> None:
        self.parameters = [stride, wind]

    @staticmethod
    @njit(cache=True)
    def reset_state(state, parameters, options, rng):
        state[0] = rng.uniform(0, options[0])

    @staticmethod
    @njit(cache=True)
    def step_state(state, parameters, action, rng):
        stride, wind = parameters
        move = (stride if action[0] == 1 else -stride) + rng.normal(0, wind)
        state[0] = min(max(state[0] + move, 0), 1)
        return -1.0, state[0] == 1

    @staticmethod
    @njit(cache=True)
    def observe(state, parameters, observation):
        observation[0] = state[0]

    def render(self) -> np.ndarray:
        picture = np.zeros((32, 256, 3), np.uint8)
        left = round(self.state[0] * 224)
        picture[:, left : left + 32] = 255
        return picture
