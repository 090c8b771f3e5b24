"""The interface of an environment whose dynamics Numba compiles."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast.runtime.errors import RollcastError
from rollcast.runtime.imports import module_name_of_file


class CompiledEnv(gym.Env):
    """An environment given by three static `numba.njit` functions of a state of numbers.

    A group of them is stepped in one compiled call. Each is also an ordinary Gymnasium environment.
    The functions' arrays are flat, and hold float64 except for `observation`, which is float32.
    """

    state_size: int
    max_episode_steps: int | None = None
    parameters: Any = ()
    """Numbers that are the same for every environment and step, such as gravity."""
    reset_defaults: dict[str, float] = {}
    """The default of each reset option, in the order of the array `options`."""

    reset_state: Callable[..., None]
    """`(state, parameters, options, rng)` fills in a zeroed `state`."""
    step_state: Callable[..., tuple[float, bool]]
    """`(state, parameters, action, rng)` changes `state`, and returns (reward, terminated)."""
    observe: Callable[..., None]
    """`(state, parameters, observation)` fills in `observation`."""

    state: np.ndarray
    """The current state, for `render` to draw."""

    def __init_subclass__(cls) -> None:
        # Numba imports the module that its cache names, which an earlier run may have loaded as
        # `file.py:Class`.
        super().__init_subclass__()
        module = sys.modules.get(cls.__module__)
        if module and (file := getattr(module, "__file__", None)):
            sys.modules.setdefault(module_name_of_file(Path(file)), module)
        if "numba" in sys.modules:
            from rollcast.runtime.installation.jit import cache_by_processor

            # Its own functions, and the helpers that its module has defined for them.
            methods = [x.__func__ for x in vars(cls).values() if isinstance(x, staticmethod)]
            cache_by_processor([*methods, *(vars(module).values() if module else ())])

    def read_options(self, options: dict | None) -> np.ndarray:
        """Return the value of each key of `reset_defaults`. Other options are ignored."""
        values = []
        for name, default in self.reset_defaults.items():
            value = (options or {}).get(name, default)
            try:
                values.append(float(value))
            except (TypeError, ValueError):
                raise RollcastError(
                    f"The reset option {name} of {type(self).__name__} is {value!r:.80}. Give a "
                    "number."
                ) from None
        return np.array(values, np.float64)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._age = 0
        self.state = np.zeros(self.state_size)
        values = self.read_options(options)
        self.reset_state(self.state, flat_floats(self.parameters), values, self.np_random)
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        reward, terminated = self.step_state(
            self.state, flat_floats(self.parameters), flat_floats(action), self.np_random
        )
        self._age += 1
        return self._observation(), reward, terminated, self._age == self.max_episode_steps, {}

    def _observation(self) -> np.ndarray:
        observation = np.zeros(self.observation_space.shape or (), np.float32)
        self.observe(self.state, flat_floats(self.parameters), observation.reshape(-1))
        return observation


def flat_floats(values: Any) -> np.ndarray:
    return np.array(values, np.float64).reshape(-1)


def can_step_compiled(maker: Any) -> bool:
    """Return whether `maker` is a `CompiledEnv` class with no `step` or `reset` in Python."""
    return (
        isinstance(maker, type)
        and issubclass(maker, CompiledEnv)
        and maker.step is CompiledEnv.step
        and maker.reset is CompiledEnv.reset
    )
