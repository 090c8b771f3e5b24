"""The base class and helpers of the batched simulators' adapters. Their floats are float32."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv


class Adapter(VectorEnv):
    """A batched simulator as a vector environment, with no action mask and a full `final_obs`."""

    outlives_group = True
    """Whether the process's next group may reuse the simulator, as a seeded reset starts afresh."""

    def __init__(self, size: int, observations: spaces.Space, actions: spaces.Space) -> None:
        self.num_envs = size
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = as_float32(observations)
        self.single_action_space = as_float32(actions)

    def seeds_from(self, seed: Any) -> list[int]:
        """Return a C int seed for each environment, from a list, a first seed or None."""
        first = int(np.random.default_rng().integers(2**31)) if seed is None else seed
        seeds = first if isinstance(first, list) else range(first, first + self.num_envs)
        return [each % 2**31 for each in seeds]


def as_float32(space: spaces.Space) -> spaces.Space:
    """Return the space with float32 in place of every other kind of float."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, as_float32(part)) for key, part in space.items()])
    if not isinstance(space, spaces.Box) or space.low.dtype.kind != "f":
        return space
    # EnvPool gives the smallest positive number as the lower bound of what has none.
    low = np.where(space.low == np.finfo(space.low.dtype).tiny, -np.inf, space.low)
    with np.errstate(over="ignore"):
        return spaces.Box(low.astype(np.float32), space.high.astype(np.float32))


def infer_space(batch: Any) -> spaces.Space:
    """Return the space of one row of a batch of observations. Named groups become a Dict."""
    if isinstance(batch, Mapping):
        return spaces.Dict([(key, infer_space(part)) for key, part in batch.items()])
    if str(batch.dtype).endswith("uint8"):
        return spaces.Box(0, 255, tuple(batch.shape[1:]), np.uint8)
    return spaces.Box(-np.inf, np.inf, tuple(batch.shape[1:]), np.float32)
