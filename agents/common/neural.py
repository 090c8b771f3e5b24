"""The base of every built-in agent: network settings, input features and heads."""

from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeVar

from gymnasium.spaces import Discrete, MultiBinary
from pydantic import PositiveFloat, PositiveInt, field_validator

from rollcast.accel.backend import OptimizerKind
from rollcast.accel.network import Dense, Head, Network
from rollcast.agents.common.features import Features
from rollcast.agents.common.interface import Agent, AgentConfig
from rollcast.proto.codec import MAX_ARRAY_BYTES
from rollcast.proto.description import Description
from rollcast.runtime.config import CodeName, Fraction, Trait

MAX_POLICY_PARAMETERS = MAX_ARRAY_BYTES // 4
"""Actors are sent the weights as one array of float32."""
Schedule = Literal["constant", "linear"]
_DEFAULT_HIDDEN = (64, 64)


class NeuralConfig(AgentConfig):
    lr: PositiveFloat = 3e-4
    lr_schedule: Schedule = "constant"
    optimizer: OptimizerKind = "adam"
    max_grad_norm: PositiveFloat | None = 0.5
    gamma: Fraction = 0.99
    hidden: tuple[PositiveInt, ...] | None = None
    """The widths of each head's hidden layers. None means the agent's default."""
    activation: Literal["tanh", "relu"] = "tanh"
    bias: bool = True
    rescale_observations: bool = False
    """Whether to map each bounded Box of floats to [-1, 1]."""
    network: Annotated[CodeName | None, Trait.MAY_CHANGE_IN_TEST] = None
    """A user's `torch.nn.Module`, which reads observations in place of the built-in encoders."""
    network_kwargs: dict[str, Any] = {}

    @field_validator("hidden")
    @classmethod
    def _within_limit(cls, hidden: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if sum(a * b for a, b in pairwise((1, *(hidden or ())))) > MAX_POLICY_PARAMETERS:
            raise ValueError(f"a policy may have at most {MAX_POLICY_PARAMETERS:,} parameters")
        return hidden

    def progress(self, steps: int) -> float:
        """Return how far schedules have run, from 0 to 1."""
        return min(1.0, steps / self.schedule_steps) if self.schedule_steps else 0.0

    def scheduled(self, value: float, schedule: Schedule, steps: int) -> float:
        return value * (1 - self.progress(steps)) if schedule == "linear" else value


C = TypeVar("C", bound=NeuralConfig)


class NeuralAgent(Agent[C]):
    acting_network: Network
    """The part of the agent's networks that actors run."""

    def __init__(self, config: C, description: Description) -> None:
        super().__init__(config, description)
        self.features = Features(
            description, config.rescale_observations, config.network, config.network_kwargs
        )
        self.heavy = self.features.has_images

    def dense_policy(self) -> dict[str, Any] | None:
        """Describe the policy's layers, if they are dense and take one scaled vector.

        Return None for any other policy, and unless the actions are Discrete or MultiBinary.
        """
        network = self.acting_network
        scale = self.features.plain_scale
        is_discrete = isinstance(self.description.action_space, Discrete | MultiBinary)
        if scale is None or network.core or not is_discrete:
            return None
        layers = network.heads[0].layers
        rows = [{"units": x.units, "activation": x.activation, "bias": x.bias} for x in layers]
        return {"inputs": network.width, "scale": scale, "layers": rows}

    def head(self, outputs: int, gain: float, default: tuple[int, ...], constants: int = 0) -> Head:
        """Return a head with the configured hidden layers, or `default` if there are none set."""
        config = self.config
        hidden = default if config.hidden is None else config.hidden
        layers = (Dense(units, config.activation, bias=config.bias) for units in hidden)
        return Head((*layers, Dense(outputs, gain=gain, bias=config.bias)), constants)

    def action_head(self, outputs: int, gain: float, constants: int = 0) -> Head:
        """Return the head that chooses actions. With action features, it scores each action."""
        if width := self.features.features_per_action:
            return replace(self.head(1, gain, _DEFAULT_HIDDEN), action_features=width)
        return self.head(outputs, gain, self.default_hidden, constants)

    @property
    def default_hidden(self) -> tuple[int, ...]:
        """A head's hidden layers by default. It needs none after a CNN or a user's network."""
        return () if self.features.has_images or self.config.network else _DEFAULT_HIDDEN
