"""Attaches an action mask and a recurrent state to a batch of observations.

An observation is a tensor, or a dict or tuple of them. A built-in network may also need an action
mask or a recurrent state, so these are attached to it. This file does not load torch.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NoReturn

from rollcast.runtime.errors import RollcastError

if TYPE_CHECKING:
    from torch import Tensor

FORBIDDEN = -1e30
"""A forbidden action's score. With -inf, the entropy's 0 * log(0) would be NaN."""


@dataclass
class ObservationContext:
    """What a built-in network needs besides an observation's own tensors."""

    allowed: Tensor | None = None
    """[N, choices] flags for the allowed actions."""
    info_mask: Tensor | None = None
    """The action mask from `info`, as a network's input, since the observation space lacks it."""
    action_features: Tensor | None = None
    critic_state: Tensor | None = None
    """[N, size], a game's global state."""
    state: Tensor | None = None
    """The recurrent state as each sequence starts. The rows are one sequence after another."""
    first: Tensor | None = None
    """[N] flags for the rows that begin an episode."""
    steps: Tensor | None = None
    """[B, T], each row's step in its sequence, where rows may repeat. `first` is then by step."""
    burn_in: Any = None
    """The observations of the burn-in steps, which lead from `state` to each sequence."""
    states: Tensor | None = None
    """The recurrent state after each row, which the network sets."""
    encoded: dict[Any, Any] = field(default_factory=dict)
    """A shared encoder's output, kept for the next head that reads it."""


class _Dict(dict):
    """A dict that can take attributes."""


class _PolicyDict(_Dict):
    def __missing__(self, key: str) -> NoReturn:
        raise RollcastError(
            f"Acting reads the observation's {key!r}, and agent.policy_keys has only "
            f"{', '.join(self)}. Add that key, or read it only in the critic."
        )


class _Tuple(tuple):
    """A tuple that can take attributes."""


def with_context(observation: Any, context: ObservationContext) -> Any:
    """Return the observation with `context` attached. A tensor is changed in place."""
    if isinstance(observation, dict):
        observation = _Dict(observation)
    elif isinstance(observation, tuple | list):
        observation = _Tuple(observation)
    observation.rollcast_context = context
    return observation


def for_policy(observation: Any, keys: Container[str]) -> Any:
    """Return a Dict observation with its context and only these keys."""
    kept: Any = _PolicyDict((key, observation[key]) for key in observation if key in keys)
    kept.rollcast_context = observation.rollcast_context
    return kept


def context_of(observation: Any) -> ObservationContext | None:
    return getattr(observation, "rollcast_context", None)


def with_context_of(source: Any, observation: Any) -> Any:
    """Return `observation` with a copy of the context that `source` has, if it has one."""
    if (context := context_of(source)) is None:
        return observation
    return with_context(observation, replace(context, encoded={}))
