"""Noise that is added to continuous actions, in order to explore."""

from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat

from rollcast.agents.interface import Context
from rollcast.runtime.config import Fraction, Section


class NoiseConfig(Section):
    noise: Literal["gaussian", "ou"] = "gaussian"
    noise_std: NonNegativeFloat = 0.1
    """In actions scaled to [-1, 1]. For Ornstein-Uhlenbeck noise, the spread that it settles at."""
    noise_decay: Fraction = 0.15
    """How much of itself Ornstein-Uhlenbeck noise forgets in a step."""


def exploration_noise(
    config: NoiseConfig, shape: tuple[int, ...], context: Context, rng: np.random.Generator
) -> np.ndarray:
    fresh = config.noise_std * rng.standard_normal(shape, np.float32)
    if config.noise == "gaussian":
        return fresh
    kept = 1 - config.noise_decay
    drifted = kept * context.memory.get("noise", fresh) + (1 - kept**2) ** 0.5 * fresh
    context.memory["noise"] = np.where(context.age[:, None] == 0, fresh, drifted)
    return context.memory["noise"]
