"""How a setting, such as the learning rate, changes over a run."""

import math
from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

_Shape = Literal["constant", "linear", "cosine"]
_Points = tuple[tuple[NonNegativeInt, NonNegativeFloat], ...]


def _checked(given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        schedule = validate(given)
    except ValidationError:
        schedule = None
    if not schedule:
        raise ValueError(
            "input should be constant, linear, cosine, or a list of [step, value] points with "
            "nothing negative, such as [[0,1e-3],[50000,1e-4]]"
        )
    if not isinstance(schedule, str) and any(a[0] >= b[0] for a, b in pairwise(schedule)):
        raise ValueError("each point's step should be later than the one before")
    return schedule


Schedule = Annotated[_Shape | _Points, WrapValidator(_checked)]
"""A schedule: `linear` and `cosine` lower a value to 0, and (step, value) points replace it."""
RateSchedule = Annotated[_Shape | Literal["adaptive"] | _Points, WrapValidator(_checked)]


def scheduled_value(value: float, schedule: Any, steps: int, progress: float) -> float:
    """Return the value after `steps`, when the run's schedules are `progress` of the way through.

    Points are joined by straight lines, and the first and last values hold beyond them.
    """
    if schedule in ("constant", "adaptive"):  # the trainer adapts a rate from this
        return value
    if schedule == "linear":
        return value * (1 - progress)
    if schedule == "cosine":
        return value * (1 + math.cos(math.pi * progress)) / 2
    points = np.array(schedule, np.float64)
    return float(np.interp(steps, points[:, 0], points[:, 1]))
