"""How to make an environment. A recipe names code to run, so it is never read from a socket."""

from dataclasses import dataclass, field
from typing import Any, Literal

import gymnasium as gym


@dataclass(frozen=True)
class Recipe:
    """An environment's id, arguments and wrappers, and how to run a group of them."""

    id: str
    """A Gymnasium id, `module:Id`, `module:Class`, `file.py:make_env` or a game's module."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: list[str] = field(default_factory=list)
    """Innermost first, each as `Name`, `module:Class` or `module:Class(arguments)`."""
    max_episode_steps: int | None = None
    vectorize: Literal["auto", "scalar"] = "auto"
    isolate: bool = False
    renders: bool = True
    """Whether previews call `render`. A server turns this off if rendering kills a process."""
    state: bool = False
    """Whether a game's observations include its `state()`."""
    keep_normalizers: bool = False
    """Whether Gymnasium's normalising wrappers stay on, and are not left to the agent."""
    fully_observed: bool = False
    """Whether the user vouches that observations hide nothing from a search."""
    batch: int | None = None
    """The size at which `describe` makes a batched simulator. 0 means the simulator's default."""
    seed: int = 0
    """The seed that a batched simulator is made with: the first of its first reset, if known."""

    @property
    def customized(self) -> bool:
        """Whether the environment differs from the one that its id alone would give."""
        return bool(self.kwargs or self.wrappers or self.max_episode_steps)

    def with_time_limit(self, env: gym.Env) -> gym.Env:
        steps = self.max_episode_steps
        return gym.wrappers.TimeLimit(env, steps) if steps else env
