"""Gradient steps that all ranks take together, and the schedules that size them."""

import math
from typing import Literal

import numpy as np

from rollcast.accel.backend import Optimizer
from rollcast.agents.interface import Collective
from rollcast.runtime.errors import RollcastError

Schedule = Literal["constant", "linear"]


class DivergedError(RollcastError):
    """Raised on every rank at once, before anything bad has reached the weights."""


def scheduled(value: float, schedule: Schedule, steps: int, schedule_steps: int | None) -> float:
    if schedule == "linear" and schedule_steps:
        return value * max(0.0, 1 - steps / schedule_steps)
    return value


def average(collective: Collective, gradient: np.ndarray, rider: float) -> tuple[np.ndarray, float]:
    """Average a gradient over the ranks, and one more number in the same all-reduce."""
    if collective.size == 1:
        return gradient, rider
    buffer = np.append(gradient, np.float32(rider))
    collective.average(buffer)
    return buffer[:-1], float(buffer[-1])


def descend(optimizer: Optimizer, gradient: np.ndarray, lr: float, max_norm: float | None) -> None:
    """Apply an averaged gradient. One rank's NaN is in every rank's average, so all refuse it."""
    with np.errstate(over="ignore", invalid="ignore"):
        norm = math.sqrt(gradient @ gradient)
    if not math.isfinite(norm):
        raise DivergedError(
            "A gradient was not finite, so training stopped before applying it. Lower agent.lr, "
            "or scale the environment's observations and rewards down."
        )
    optimizer.step(gradient, lr, min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0)
