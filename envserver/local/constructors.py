"""A recipe's id and arguments, resolved into what makes its environments."""

from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
from gymnasium.vector import VectorEnv


@dataclass(frozen=True)
class EnvConstructors:
    scalar: Callable[[], gym.Env]
    vector: Callable[[int], VectorEnv] | None = None
    stack: int = 1
    clip_reward: bool = False
    life_loss_terminates: bool = False
    """Whether a fall in `info["lives"]` is learned from as the end of an episode."""
    seeds_apart: bool = True
    """False if a vector's environments may share one seed, and scalar ones could be had."""
