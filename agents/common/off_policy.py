"""The base of agents that learn from replay, and the settings that their families share."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
from gymnasium import Space, spaces
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from rollcast.agents.acting.noise import NoiseConfig
from rollcast.agents.common.lazy_torch import Tensor, modules, torch
from rollcast.agents.common.neural import Added, Fixed, NeuralAgent, NeuralConfig
from rollcast.agents.networks import architectures
from rollcast.proto.spaces import leaf_bytes
from rollcast.proto.step_options import MAX_GOALS, Strategy
from rollcast.runtime.config import Fraction

_SLOT_BYTES = 10
"""What a replay slot takes besides its frame and action: the age, the reward and two flags."""
_GOAL_BYTES = 6
"""What a relabelled goal takes besides itself: its reward and flags."""
_TREE_BYTES = 24
"""The most that the sum tree takes for a slot: its leaf, and its share of the nodes above."""


class OffPolicyConfig(NeuralConfig):
    unroll: Fixed[PositiveInt] = 4
    minibatch: Fixed[PositiveInt] = 256
    activation: Fixed[Literal["tanh", "relu"]] = "relu"
    max_grad_norm: PositiveFloat | None = 10.0
    buffer_size: Fixed[PositiveInt] = 1_000_000
    warmup_steps: NonNegativeInt = 1000
    """Steps before the first update."""
    random_warmup: Added[bool] = True
    """Whether the warm-up's actions are random, and not the policy's."""
    updates_per_step: PositiveFloat = 1.0
    n_step: PositiveInt = 1
    prioritized: Fixed[bool] = False
    priority_alpha: Fixed[Fraction] = 0.6
    priority_beta: Fraction = 0.4
    """The importance-sampling exponent at the start. It rises to 1 over the schedule."""
    fanout: Fixed[int] = Field(default=16, ge=2, le=1024)
    normalize_observations: Added[Fixed[bool]] = False
    normalize_rewards: Added[Fixed[bool]] = False
    hindsight: Added[Fixed[Strategy | None]] = None
    """Which of an episode's achieved goals a step is also learned from, as if they were wanted."""
    hindsight_goals: Added[Fixed[int]] = Field(default=4, ge=1, le=MAX_GOALS)
    """How many such goals each step gets. A batch has that many for each real one."""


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
    critic_warmup_steps: Added[NonNegativeInt] = 0
    """Steps after the warm-up in which only the critics learn, which spares a trained actor."""

    def actor_learns(self, steps: int) -> bool:
        return not self.critic_warmup_steps or steps >= self.warmup_steps + self.critic_warmup_steps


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

    def make_critics(self, count: int, outputs: int | None = None) -> torch.nn.Module:
        """Return a new module from observations and actions to [count, N] values.

        With `outputs`, it gives [count, N, outputs] for a Box. For Discrete actions it may be
        called without them, and then gives [count, N, actions].
        """
        architecture = architectures.critics(self, count, outputs or 1)
        if isinstance(self.description.action_space, spaces.Discrete):
            return modules.DiscreteCritics(self.features, architecture)
        return modules.Critics(self.features, architecture, squeezes=outputs is None)

    def set_priorities(self, errors: Tensor) -> None:
        """Give the [N] TD errors of this batch. Prioritised replay samples by their size."""
        self._training.set_priorities(errors)

    def buffer_bytes(self) -> int:
        leaves = self.description.observation_leaves + self.description.action_leaves
        slot = sum(leaf_bytes(leaves)) + _SLOT_BYTES + _TREE_BYTES * self.config.prioritized
        if self.config.hindsight and (goals := self.description.goal_leaves):
            slot += self.config.hindsight_goals * (leaf_bytes(leaves)[goals[1]] + _GOAL_BYTES)
        return self.config.buffer_size * slot


def hindsight_option(agent: Any) -> tuple[Any, ...]:
    """Return what an agent needs in `StepOptions.hindsight`."""
    config = agent.config
    is_wanted = isinstance(agent, OffPolicy) and config.hindsight
    return (config.hindsight, config.hindsight_goals) if is_wanted else ()


def is_bounded_box(space: Space) -> bool:
    """Return whether the space is a Box of floats with finite bounds."""
    is_box = isinstance(space, spaces.Box) and space.is_bounded()
    return is_box and np.dtype(space.dtype).kind == "f"
