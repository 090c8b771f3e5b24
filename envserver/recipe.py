"""How to make an environment. Only whoever starts a server writes one: it is never received."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import gymnasium as gym
from gymnasium.vector import VectorEnv


@dataclass(frozen=True)
class Recipe:
    id: str
    """A Gymnasium id, `module:Id`, `module:Class` or `file.py:make_env`."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: list[str] = field(default_factory=list)
    """Innermost first, each as `Name`, `module:Class` or `module:Class(arguments)`."""
    max_episode_steps: int | None = None
    vectorize: Literal["auto", "scalar"] = "auto"

    @property
    def customized(self) -> bool:
        return bool(self.kwargs or self.wrappers or self.max_episode_steps)


@dataclass(frozen=True)
class Source:
    """A recipe's id and arguments, resolved."""

    scalar: Callable[[], gym.Env]
    vector: Callable[[int], VectorEnv] | None = None
    stack: int = 1
    clip_reward: bool = False
    life_loss_terminates: bool = False
    """Whether a fall in `info["lives"]` is learned from as the end of an episode."""
