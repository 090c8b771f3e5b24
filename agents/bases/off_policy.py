"""The base of agents that learn from replay."""

from __future__ import annotations

from typing import Any, ClassVar, TypeVar

import numpy as np
from gymnasium import Space, spaces
from torch import Tensor

from rollcast.agents.acting.step import state_size
from rollcast.agents.bases.critics import WithCritics
from rollcast.agents.common.interface import Learner, Rank
from rollcast.agents.common.settings import OffPolicyConfig
from rollcast.agents.training.from_replay import ReplayLearner
from rollcast.proto.spaces import leaf_bytes

_SLOT_BYTES = 10
"""The bytes of a replay slot besides its frame and action: the age, the reward and two flags."""
_GOAL_BYTES = 6
"""The bytes of a relabelled goal's reward and flags."""
_TREE_BYTES = 24
"""The most bytes that a slot takes in the sum tree: its leaf, and its share of the nodes above."""


C = TypeVar("C", bound=OffPolicyConfig)


class OffPolicy(WithCritics[C]):
    """The base class of agents that learn from a replay buffer.

    A subclass defines `networks`, `act`, and either `loss` or `critic_loss` and `actor_loss`.
    Discrete actions are indexes from 0. A Box's are in [-1, 1], and scaled for the environment.
    """

    Config: ClassVar[type[Any]] = OffPolicyConfig
    actors_set_priorities: ClassVar[bool] = False
    """Whether a new step's priority is its TD error under the actor's `values`, not the largest."""
    forgets_largest_priority: ClassVar[bool] = False
    """Whether the largest priority is recomputed from the stored steps when the targets move."""

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        return isinstance(action_space, spaces.Discrete) or is_bounded_box(action_space)

    def assessment_episodes(self, update: int) -> int:
        """Return how many episodes a policy must play well to be the one that is saved and tested.

        If it is 0 at update 0, that is always the latest policy.
        """
        return 0

    def epsilon(self, steps: int) -> float:
        """Return the share of Discrete actions that are random, once the warm-up is over."""
        return 0.0

    def epsilon_by_env(self, place: Tensor) -> Tensor | float:
        """Return each environment's lowest epsilon, given its position among them from 0 to 1."""
        return 0.0

    def problems_in(self, metrics: dict[str, float]) -> list[str]:
        """Return a warning for each problem that a round's metrics show. Each is logged once."""
        return []

    def set_priorities(self, errors: Tensor) -> None:
        """Report this batch's [N] TD errors. Prioritised replay samples by their size."""
        self._training.set_priorities(errors)

    def learner(self, rank: Rank) -> Learner:
        return ReplayLearner(self, rank)

    def buffer_bytes(self) -> int:
        least = self.description.with_max_set_size(1)  # a set takes only what it has
        leaves = least.observation_leaves + least.action_leaves
        slot = sum(leaf_bytes(leaves)) + _SLOT_BYTES + _TREE_BYTES * self.config.prioritized
        slot += 4 * (len(self.config.info_keys) + state_size(self))
        if self.config.hindsight and (goals := self.description.goal_leaves):
            slot += self.config.hindsight_goals * (leaf_bytes(leaves)[goals[1]] + _GOAL_BYTES)
        return self.config.buffer_size * slot


def is_bounded_box(space: Space) -> bool:
    """Return whether the space is a Box of floats with finite bounds."""
    is_box = isinstance(space, spaces.Box) and space.is_bounded()
    return is_box and np.dtype(space.dtype).kind == "f"
