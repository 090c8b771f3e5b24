"""The base of agents that learn from replay, and the settings that their families share."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
from gymnasium import Space, spaces
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from rollcast.agents.acting.noise import NoiseConfig
from rollcast.agents.common.lazy_torch import Tensor, modules, torch
from rollcast.agents.common.neural import Fixed, NeuralAgent, NeuralConfig
from rollcast.agents.networks import architectures
from rollcast.proto.spaces import leaf_bytes
from rollcast.runtime.config import Fraction

_SLOT_BYTES = 10
"""What a replay slot takes besides its frame and action: the age, the reward and two flags."""
_TREE_BYTES = 24
"""The most that the sum tree takes for a slot: its leaf, and its share of the nodes above."""


class OffPolicyConfig(NeuralConfig):
    unroll: Fixed[PositiveInt] = 4
    minibatch: Fixed[PositiveInt] = 256
    activation: Fixed[Literal["tanh", "relu"]] = "relu"
    max_grad_norm: PositiveFloat | None = 10.0
    buffer_size: Fixed[PositiveInt] = 1_000_000
    warmup_steps: NonNegativeInt = 1000
    """Steps of random actions, before the first update."""
    updates_per_step: PositiveFloat = 1.0
    n_step: PositiveInt = 1
    prioritized: Fixed[bool] = False
    priority_alpha: Fixed[Fraction] = 0.6
    priority_beta: Fraction = 0.4
    """The importance-sampling exponent at the start. It rises to 1 over the schedule."""
    fanout: Fixed[int] = Field(default=16, ge=2, le=1024)


class QLearningConfig(OffPolicyConfig):
    lr: PositiveFloat = 1e-4
    minibatch: Fixed[PositiveInt] = 32
    updates_per_step: PositiveFloat = 0.25
    target_every: PositiveInt = 250
    """Updates between copies to the target network."""
    huber_delta: PositiveFloat = 1.0
    """The error beyond which the loss is linear."""
    double: bool = False
    dueling: Fixed[bool] = False


class ContinuousConfig(NoiseConfig, OffPolicyConfig):
    lr: PositiveFloat = 1e-3
    tau: Fraction = 0.005
    """How far the targets move towards the learned networks at each update."""


C = TypeVar("C", bound=OffPolicyConfig)


class OffPolicy(NeuralAgent[C]):
    """An algorithm gives `networks`, `act`, and `loss` or else `critic_loss` and `actor_loss`.

    A Discrete action is an index from 0. A Box's actions are in [-1, 1], and only the environment
    sees them in its own bounds.
    """

    Config: ClassVar[type[Any]] = OffPolicyConfig
    target_networks: ClassVar[tuple[str, ...]] = ()
    """The networks that have a slowly moving copy, which is `nets["target_NAME"]`."""
    actors_set_priorities: ClassVar[bool] = False
    """Whether a new step's priority is its TD error under the actor's `values`, not the largest."""

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        return isinstance(action_space, spaces.Discrete) or is_bounded_box(action_space)

    def target_rate(self, update: int) -> float:
        """Return how far the target networks move after this update. The first update is 1."""
        return getattr(self.config, "tau", 0.005)

    def is_due(self, network: str, update: int) -> bool:
        """Return whether a network with a loss of its own, such as `actor`, is in this update."""
        return True

    def epsilon(self, steps: int) -> float:
        """Return the share of Discrete actions that are random, once the warm-up is over."""
        return 0.0

    def epsilon_by_env(self, place: np.ndarray) -> np.ndarray | float:
        """Return each environment's lowest epsilon, given its position among them from 0 to 1."""
        return 0.0

    def make_q_network(self, dueling: bool = False) -> torch.nn.Module:
        """Return a new module that gives [N, actions] values. A forbidden action's is -1e30."""
        return modules.QNetwork(self.features, architectures.q_network(self, dueling))

    def make_actor(self, outputs_per_action: int = 1) -> torch.nn.Module:
        """Return a new module that gives this many numbers for each one in a Box action."""
        return modules.PlainNetwork(self.features, architectures.actor(self, outputs_per_action))

    def make_critics(self, count: int) -> torch.nn.Module:
        """Return a new module from observations and Box actions to [count, N] values."""
        return modules.Critics(self.features, architectures.critics(self, count))

    def set_priorities(self, errors: Tensor) -> None:
        """Give the [N] TD errors of this batch. Prioritised replay samples by their size."""
        self._training.set_priorities(errors)

    def buffer_bytes(self) -> int:
        leaves = self.description.observation_leaves + self.description.action_leaves
        slot = sum(leaf_bytes(leaves)) + _SLOT_BYTES + _TREE_BYTES * self.config.prioritized
        return self.config.buffer_size * slot


def is_bounded_box(space: Space) -> bool:
    """Return whether the space is a Box of floats with finite bounds."""
    is_box = isinstance(space, spaces.Box) and space.is_bounded()
    return is_box and np.dtype(space.dtype).kind == "f"
