"""Hindsight relabelling as it travels: the option that asks for it, and an episode's results."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from rollcast.proto.codec import ProtocolError

Strategy = Literal["future", "final", "episode"]
MAX_GOALS = 64
INFO_KEY = "hindsight"
"""The key of the results in the `info` of an episode's last step."""


def check_option(option: Sequence[Any]) -> None:
    match option:
        case []:
            return
        case [str(name), int(goals)] if name in get_args(Strategy) and 1 <= goals <= MAX_GOALS:
            return
    raise ProtocolError(f"`hindsight` must be [strategy, goals], with 1 to {MAX_GOALS} goals.")


def read_relabelled(info: dict[str, Any], length: int) -> dict[str, np.ndarray]:
    """Return the [length, goals, ...] `goal`, `reward` and `terminated` in an episode's `info`."""
    given = info.get(INFO_KEY)
    arrays = {}
    for name in ("goal", "reward", "terminated"):
        array = given.get(name) if isinstance(given, dict) else None
        if not isinstance(array, np.ndarray) or array.ndim < 2 or len(array) != length:
            raise ProtocolError(
                f"The episode's last info has no hindsight `{name}` for each of its {length} steps."
            )
        arrays[name] = array
    return arrays
