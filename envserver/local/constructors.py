"""The functions that make a recipe's environments, with the preprocessing that they need."""

from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
from gymnasium.vector import VectorEnv

from rollcast.envserver.compiled.env import CompiledEnv


@dataclass(frozen=True)
class EnvConstructors:
    scalar: Callable[[], gym.Env]
    """Makes one environment."""
    vector: Callable[[int], VectorEnv | None] | None = None
    """Makes a native vector environment of a given size, if there is one."""
    stack: int = 1
    clip_reward: bool = False
    life_loss_terminates: bool = False
    """Whether a fall in `info["lives"]` is learned from as the end of an episode."""
    vector_when_raw: bool = True
    """Whether to use `vector` under `StepOptions.raw`, which gives each environment its own seed.

    It is False if the vector may take only one seed, and real scalar environments exist.
    """
    vector_when_saved: bool = True
    """Whether to use `vector` for a group that will be saved, though it may not save its state."""
    compiled: Callable[[], CompiledEnv] | None = None
    """Makes the one compiled environment that steps a whole group, if there is one."""
    default_size: int = 0
    """A batched simulator's default number of environments, or 0 if `vector` is not one."""
