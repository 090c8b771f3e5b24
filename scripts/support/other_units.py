"""A task as a user's simulator might give it, with numbers far from 1."""

import gymnasium as gym
import numpy as np


def pendulum() -> gym.Env:
    """Pendulum, with its position in millimetres and its speed in degrees a second."""
    factor = np.array([1000, 1000, 57.3], np.float32)
    space = gym.spaces.Box(-1000, 1000, (3,))
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda x: factor * x, space)
