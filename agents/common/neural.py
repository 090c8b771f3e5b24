"""What `OnPolicy` and `OffPolicy` share: settings, networks, and the tools that a loss can use."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, wraps
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self, TypeVar, cast

from gymnasium.spaces import Discrete, MultiBinary
from pydantic import PositiveFloat, PositiveInt, field_validator

from rollcast.accel.backend import EPSILON, Backend, OptimizerKind
from rollcast.accel.network import Network
from rollcast.agents.common import paths
from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.interface import Agent, AgentConfig, Learner, NamedArrays, Policy, Rank
from rollcast.agents.common.lazy_torch import Tensor, modules, torch
from rollcast.agents.common.schedules import Schedule, scheduled_value
from rollcast.agents.networks import architectures
from rollcast.agents.networks.features import Features
from rollcast.agents.networks.observation import context_of
from rollcast.proto.codec import MAX_ARRAY_BYTES
from rollcast.proto.description import Description
from rollcast.runtime.config import CodeName, Fraction, Trait
from rollcast.runtime.errors import RollcastError

MAX_POLICY_PARAMETERS = MAX_ARRAY_BYTES // 4
"""Actors are sent the weights as one array of float32."""
T = TypeVar("T")
Loss = TypeVar("Loss", bound=Callable[..., Any])
Fixed = Annotated[T, Trait.FIXED_IN_RUN]
Added = Annotated[T, Trait.MAY_BE_ABSENT]
ACTOR_LR = "lr of the actor"
"""The name under which `scheduled` gives the rate of each loss but the first. No key has it."""


class NeuralConfig(AgentConfig):
    lr: PositiveFloat = 3e-4
    lr_schedule: Schedule = "constant"
    optimizer: Fixed[OptimizerKind] = "adam"
    optimizer_epsilon: Added[Fixed[PositiveFloat]] = EPSILON
    max_grad_norm: PositiveFloat | None = 0.5
    gamma: Fraction = 0.99
    hidden: Fixed[tuple[PositiveInt, ...] | None] = None
    """The widths of each head's hidden layers. None means the agent's default."""
    activation: Fixed[Literal["tanh", "relu"]] = "tanh"
    bias: Fixed[bool] = True
    cnn: Added[Fixed[Literal["nature", "impala"]]] = "nature"
    """The network for images of 36 by 36 or more."""
    small_cnn: Added[Fixed[bool]] = False
    """Whether smaller images go through a CNN of their own, and are not flattened."""
    rescale_observations: Fixed[bool] = False
    """Whether to map each bounded Box of floats to [-1, 1]."""
    network: Annotated[CodeName | None, Trait.MAY_CHANGE_IN_TEST, Trait.FIXED_IN_RUN] = None
    """A user's `torch.nn.Module`, which reads observations in place of the built-in encoders."""
    network_kwargs: Fixed[dict[str, Any]] = {}
    fused: Fixed[bool] = True
    """False learns in plain, eager torch: no fused kernels and no CUDA graphs."""

    @field_validator("hidden")
    @classmethod
    def _within_limit(cls, hidden: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if sum(a * b for a, b in pairwise((1, *(hidden or ())))) > MAX_POLICY_PARAMETERS:
            raise ValueError(f"a policy may have at most {MAX_POLICY_PARAMETERS:,} parameters")
        return hidden

    def progress(self, steps: int) -> float:
        """Return how far schedules have run, from 0 to 1."""
        return min(1.0, steps / self.schedule_steps) if self.schedule_steps else 0.0

    def actor_learns(self, steps: int) -> bool:
        return True

    def scheduled(self, name: str, steps: int) -> float:
        """Return a setting's value after `steps`, under its `NAME_schedule` if it has one."""
        if name == ACTOR_LR:
            return self.scheduled("lr", steps) if self.actor_learns(steps) else 0.0
        schedule: Any = getattr(self, f"{name}_schedule", "constant")
        return scheduled_value(getattr(self, name), schedule, steps, self.progress(steps))


class Training(Protocol):
    """What the learner that is running an agent's methods does for them."""

    steps: int

    @property
    def fused_loss(self) -> Callable[..., Tensor | None] | None: ...

    def log(self, name: str, value: Tensor | float) -> None: ...

    def scheduled(self, name: str) -> Tensor: ...

    def mean_over_ranks(self, tensor: Tensor) -> Tensor: ...

    def stop_if(self, condition: Tensor) -> None: ...

    def set_priorities(self, errors: Tensor) -> None: ...


class _NotTraining:
    fused_loss = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise RollcastError(
            f"self.{name} works only in the learner: in rewards, targets and the losses. To pass a "
            "value to the actors, keep it in a buffer of a network that they act with."
        )


def may_run_fused(loss: Loss) -> Loss:
    """Let the kernels compute a built-in loss that a subclass calls, if they give the same result.

    An edit to the loss's file turns this off.
    """

    @wraps(loss)
    def fused_or_not(agent: NeuralAgent, nets: Networks, batch: Batch) -> Tensor:
        fused = agent._training.fused_loss
        value = fused(loss, nets, batch) if fused else None
        return loss(agent, nets, batch) if value is None else value

    return cast(Loss, fused_or_not)


C = TypeVar("C", bound=NeuralConfig)


class NeuralAgent(Agent[C]):
    """An agent that is defined by its torch networks and its losses."""

    acts_with: ClassVar[tuple[str, ...]]
    """The names of the networks that `act` uses. Only these are sent to the actors."""
    _training: Training = cast(Training, _NotTraining())
    """Set by the learner."""

    def __init__(self, config: C, description: Description) -> None:
        super().__init__(config, description)
        self.features = Features(
            description,
            config.rescale_observations,
            config.network,
            config.network_kwargs,
            getattr(config, "normalize_observations", False),
            getattr(config, "center_images", False),
            config.cnn,
            config.small_cnn,
        )
        self.heavy = self.features.has_images
        self._acting_modules: dict[Backend, Any] = {}

    def __deepcopy__(self, memo: Any) -> Self:
        """A copy of a network that calls one of the agent's methods shares the agent."""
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

    def values(self, nets: Networks, observation: Any) -> Tensor:
        """Return what a loaded policy's `values` gives."""
        raise RollcastError(
            f"{type(self).__name__} has no values. Define its values(nets, observation)."
        )

    # What its methods can use.

    def make_network(self, outputs: int, gain: float = 1.0) -> torch.nn.Module:
        """Return a new module from observations to [N, outputs], with the configured layers.

        `gain` scales the initial weights of the last layer.
        """
        return modules.PlainNetwork(self.features, architectures.plain(self, outputs, gain))

    def make_encoder(self) -> torch.nn.Module:
        """Return a new module from observations to [N, module.width] features, for your heads."""
        return modules.encoder_alone(self.features, architectures.encoder_alone(self))

    def make_actor(self, outputs_per_action: int = 1) -> torch.nn.Module:
        """Return a new module that gives this many numbers for each one in a Box action.

        For Discrete actions it gives their logits, where a forbidden action's is -1e30.
        """
        is_discrete = isinstance(self.description.action_space, Discrete)
        kind = modules.QNetwork if is_discrete else modules.PlainNetwork
        return kind(self.features, architectures.actor(self, outputs_per_action))

    def hidden_sizes(self) -> tuple[int, ...]:
        """Return the widths of a head's hidden layers: `hidden`, or its default."""
        return architectures.hidden_sizes(self)

    def action_mask(self, observation: Any) -> Tensor | None:
        """Return [N, choices] flags for the allowed actions, if the environment gives them."""
        context = context_of(observation)
        return context.allowed if context else None

    @property
    def steps(self) -> int:
        """The environment steps before the round that is being learned from."""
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

    # What the rest of Rollcast uses.

    def policy(self, backend: Backend, weights: NamedArrays) -> Policy:
        return paths.make_policy(self, backend, weights)

    def learner(self, rank: Rank) -> Learner:
        return paths.make_learner(self, rank)

    @cached_property
    def acting_network(self) -> Network | None:
        """The network that kernels can act with, or None if acting needs the agent's torch code."""
        return paths.acting_network(self)

    @property
    def uses_threads(self) -> bool:
        """A plain network's kernels give the same weights on any number of threads."""
        return self.heavy or bool(self.acting_network and self.acting_network.is_plain)

    def dense_policy(self) -> dict[str, Any] | None:
        """Describe the policy's layers, if they are dense and take one scaled vector.

        Return None for any other policy, and unless the actions are Discrete or MultiBinary.
        """
        network = self.acting_network
        scale = self.features.plain_scale
        is_discrete = isinstance(self.description.action_space, Discrete | MultiBinary)
        if network is None or scale is None or network.core or not is_discrete:
            return None
        layers = network.heads[0].layers
        rows = [{"units": x.units, "activation": x.activation, "bias": x.bias} for x in layers]
        return {"inputs": network.width, "scale": scale, "layers": rows}
