"""Noise that is added to continuous actions, in order to explore."""

from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat

from rollcast.agents.common.interface import Context
from rollcast.runtime.config import Fraction, Section


class NoiseConfig(Section):
    noise: Literal["gaussian", "ou"] = "gaussian"
    noise_std: NonNegativeFloat = 0.1
    """The (stationary) standard deviation of the noise, for actions in [-1, 1]."""
    noise_decay: Fraction = 0.15
    """The fraction by which Ornstein-Uhlenbeck noise decays in each step."""


def exploration_noise(
    config: NoiseConfig, shape: tuple[int, ...], context: Context, rng: np.random.Generator
) -> np.ndarray:
    """Return one step's noise. Ornstein-Uhlenbeck noise starts afresh with each episode."""
    fresh = config.noise_std * rng.standard_normal(shape, np.float32)
    if config.noise == "gaussian":
        return fresh
    persistence = 1 - config.noise_decay
    correlated = (
        persistence * context.memory.get("noise", fresh) + (1 - persistence**2) ** 0.5 * fresh
    )
    context.memory["noise"] = np.where(context.age[:, None] == 0, fresh, correlated)
    return context.memory["noise"]
