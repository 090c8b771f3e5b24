"""The base of `OnPolicy` and `OffPolicy`, with the tools for building networks and losses."""

from __future__ import annotations

import inspect
from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self, TypeVar, cast

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from rollcast.accel.backend import Backend
from rollcast.accel.graph.ir import Graph
from rollcast.accel.graph.recorder import Obstacle, current_recorder
from rollcast.agents.acting.recording import Acting
from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.interface import Agent, NamedArrays, Policy
from rollcast.agents.common.layout import Inventory
from rollcast.agents.common.observation import context_of
from rollcast.agents.common.settings import NeuralConfig
from rollcast.agents.networks import modules
from rollcast.agents.networks.building import inventory_of
from rollcast.agents.networks.features import Features
from rollcast.proto.description import Description
from rollcast.proto.spaces import leaf_paths
from rollcast.runtime.errors import RollcastError


class Training(Protocol):
    """The learner's side of an agent's `log`, `scheduled` and other training-time methods."""

    steps: int

    def log(self, name: str, value: Tensor | float) -> None: ...

    def scheduled(self, name: str) -> Tensor: ...

    def mean_over_ranks(self, tensor: Tensor) -> Tensor: ...

    def max_over_ranks(self, tensor: Tensor) -> Tensor: ...

    def stop_if(self, condition: Tensor) -> None: ...

    def adapt_rate(self, kl: Tensor) -> None: ...

    def set_priorities(self, errors: Tensor) -> None: ...


class _NotTraining:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise RollcastError(
            f"self.{name} works only in the learner: in rewards, targets and the losses. To pass a "
            "value to the actors, keep it in a buffer of a network that they act with."
        )


C = TypeVar("C", bound=NeuralConfig)


class NeuralAgent(Agent[C]):
    """An agent that is defined by its torch networks and its losses."""

    acts_with: ClassVar[tuple[str, ...]]
    """The names of the networks that `act` uses. Only these are sent to the actors."""
    _training: Training = cast(Training, _NotTraining())
    """The trainer that is running the agent's methods. The learner sets it."""

    def __init__(self, config: C, description: Description) -> None:
        super().__init__(config, description)
        self.features = Features(self.description, config)
        self.policy_features = self.features.for_keys("policy_keys")
        self.heavy = self.features.has_images

    def __deepcopy__(self, memo: Any) -> Self:
        """Return the agent itself, so that a copy of a network that calls its methods shares it."""
        return self

    # What an algorithm defines, besides its losses.

    @abstractmethod
    def networks(self) -> Networks:
        """Return new modules by name. Their parameters are trained, shared and saved."""

    @abstractmethod
    def act(self, nets: Networks, observation: Any) -> Any:
        """Return actions, or a distribution over them whose `mode` is the greedy action."""

    def rewards(self, nets: Networks, batch: Batch) -> Tensor:
        """Return the [N] rewards to learn from. Each row of the batch is one step."""
        return batch.reward

    def optimizer(self, name: str, parameters: list[Tensor]) -> torch.optim.Optimizer | None:
        """Return an optimiser for a loss's parameters, or None for the one that is configured.

        `name` is `loss` for that method, and NAME for a `NAME_loss`.
        """
        return None

    def values(self, nets: Networks, observation: Any) -> Tensor:
        """Return the value estimates for a batch, which a loaded policy's `values` calls."""
        raise RollcastError(
            f"{type(self).__name__} has no values. Define its values(nets, observation)."
        )

    # What its methods can use.

    def make_network(
        self, outputs: int, gain: float = 1.0, critic: bool = False
    ) -> torch.nn.Module:
        """Return a new module that maps observations to [N, outputs], with the configured layers.

        `gain` scales the initial weights of the last layer. It reads `policy_keys` or, as a
        `critic`, `critic_keys`.
        """
        features = self.critic_features if critic else self.policy_features
        return modules.plain_network(features, outputs, gain)

    def make_encoder(self, critic: bool = False) -> torch.nn.Module:
        """Return a new module that maps observations to [N, module.width] features for a head."""
        features = self.critic_features if critic else self.policy_features
        return modules.encoder_alone(features, type(self).__name__)

    def make_actor(self, outputs_per_action: int = 1) -> torch.nn.Module:
        """Return a new module with `outputs_per_action` outputs for each number in a Box action.

        For Discrete actions it gives their logits, where a forbidden action's is -1e30.
        """
        if isinstance(self.description.action_space, Discrete):
            return modules.q_network(self.policy_features, 0.01)
        return modules.actor(self.policy_features, outputs_per_action)

    def hidden_sizes(self) -> tuple[int, ...]:
        """Return the widths of a head's hidden layers: `hidden`, or its default."""
        return self.policy_features.hidden_sizes()

    def action_mask(self, observation: Any) -> Tensor | None:
        """Return [N, choices] flags for the allowed actions, if the environment gives them."""
        context = context_of(observation)
        return context.allowed if context else None

    @property
    def steps(self) -> int:
        """The number of environment steps taken before the round that is being learned from."""
        if (recorder := current_recorder()) and not recorder.obstacle:
            caller = inspect.stack(0)[1]
            fix = 'Use the tensor self.scheduled("steps")'
            place = f"{caller.filename}:{caller.lineno}"
            recorder.obstacle = Obstacle(place, "reads self.steps, which keeps changing", fix)
        return self._training.steps

    def log(self, name: str, value: Tensor | float) -> None:
        """Record a metric. The logs get its mean over a round's updates, and over the ranks."""
        self._training.log(name, value)

    def scheduled(self, name: str) -> Tensor:
        """Return a setting's value for this round, under the setting `NAME_schedule`."""
        return self._training.scheduled(name)

    def mean_over_ranks(self, tensor: Tensor) -> Tensor:
        """Return the mean of every rank's tensor, with no gradient. Every rank must call it."""
        return self._training.mean_over_ranks(tensor)

    def max_over_ranks(self, tensor: Tensor) -> Tensor:
        """Return the elementwise maximum of all ranks' finite tensors. Every rank must call it."""
        return self._training.max_over_ranks(tensor)

    # What the rest of Rollcast uses.

    @property
    def critic_features(self) -> Features:
        return self.features.for_keys("critic_keys")

    @cached_property
    def policy_leaves(self) -> list[int]:
        """The indexes of the observation's leaves that acting reads, with any mask from `info`."""
        keys = self.config.policy_keys
        paths = leaf_paths(self.description.observation_space)
        hidden = {index for index, path in enumerate(paths) if keys and path[0] not in keys}
        return [n for n in range(len(self.description.observation_leaves)) if n not in hidden]

    def policy(self, backend: Backend, weights: NamedArrays) -> Policy:
        return self._acting.policy(self, backend, weights)

    @property
    def has_plain_policy(self) -> bool:
        """Whether the policy only calls `act`, as it does unless a user has overridden `policy`."""
        return all(x.__module__.startswith("rollcast.") for x in (self.policy, self.rollout_policy))

    def recorded_acting(self) -> NamedArrays | None:
        return self._acting.for_actors(self) if self.has_plain_policy else None

    def acting_graph(self) -> Graph | None:
        """Return the recording of one row's greedy action, if that can be recorded."""
        return self._acting.graph(self)

    def inventory(self) -> Inventory:
        return inventory_of(self)

    def policy_size(self) -> int:
        """Return the number of parameters that the actors are sent."""
        return self._acting.size

    def dense_policy(self) -> dict[str, Any] | None:
        """Describe the policy's layers for another program to run, if they are all dense."""
        return self._acting.dense_policy(self)

    @property
    def uses_threads(self) -> bool:
        return self.heavy or self.config.fused

    @cached_property
    def _acting(self) -> Acting:
        return Acting(self)
