"""What every built-in agent shares: the settings of its networks, and what those read."""

from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from gymnasium.spaces import Discrete, MultiBinary
from pydantic import PositiveFloat, PositiveInt

from rollcast.accel.backend import OptimizerKind
from rollcast.accel.network import Dense, Head, Network
from rollcast.agents.features import Features
from rollcast.agents.interface import Agent, AgentConfig
from rollcast.proto.description import Description
from rollcast.runtime.config import CodeName, Fraction, Trait

Schedule = Literal["constant", "linear"]
_SMALL_TOWER = (64, 64)


class NeuralConfig(AgentConfig):
    lr: PositiveFloat = 3e-4
    lr_schedule: Schedule = "constant"
    optimizer: OptimizerKind = "adam"
    max_grad_norm: PositiveFloat | None = 0.5
    gamma: Fraction = 0.99
    hidden: tuple[PositiveInt, ...] | None = None
    """Each head's own layers. None leaves them to the agent."""
    activation: Literal["tanh", "relu"] = "tanh"
    bias: bool = True
    rescale_observations: bool = False
    """Whether to map each bounded Box of floats to [-1, 1]."""
    network: Annotated[CodeName | None, Trait.MAY_CHANGE_IN_TEST] = None
    """A user's `torch.nn.Module`, which reads observations in place of the built-in encoders."""
    network_kwargs: dict[str, Any] = {}

    def progress(self, steps: int) -> float:
        """Return how far schedules have run, from 0 to 1."""
        return min(1.0, steps / self.schedule_steps) if self.schedule_steps else 0.0

    def scheduled(self, value: float, schedule: Schedule, steps: int) -> float:
        return value * (1 - self.progress(steps)) if schedule == "linear" else value


C = TypeVar("C", bound=NeuralConfig)


class NeuralAgent(Agent[C]):
    acting_network: Network

    def __init__(self, config: C, description: Description) -> None:
        super().__init__(config, description)
        self.features = Features(
            description, config.rescale_observations, config.network, config.network_kwargs
        )
        self.heavy = self.features.has_images

    def dense_policy(self) -> dict[str, Any] | None:
        """Describe a policy that is only layers on one scaled vector, and picks by its outputs."""
        network = self.acting_network
        scale = self.features.plain_scale
        picks = isinstance(self.description.action_space, Discrete | MultiBinary)
        if scale is None or network.core or not picks:
            return None
        layers = network.heads[0].layers
        rows = [{"units": x.units, "activation": x.activation, "bias": x.bias} for x in layers]
        return {"inputs": network.width, "scale": scale, "layers": rows}

    def head(self, outputs: int, gain: float, usual: tuple[int, ...], constants: int = 0) -> Head:
        """`usual` are the hidden layers if the user gave none."""
        config = self.config
        hidden = usual if config.hidden is None else config.hidden
        tower = (Dense(units, config.activation, bias=config.bias) for units in hidden)
        return Head((*tower, Dense(outputs, gain=gain, bias=config.bias)), constants)

    def action_head(self, outputs: int, gain: float, constants: int = 0) -> Head:
        """One small network scores every action, if the observation describes each."""
        if scores := self.features.scores:
            return replace(self.head(1, gain, _SMALL_TOWER), scores=scores)
        return self.head(outputs, gain, self.small_tower, constants)

    @property
    def small_tower(self) -> tuple[int, ...]:
        """An encoder that learns leaves a head little to do."""
        return () if self.features.has_images or self.config.network else _SMALL_TOWER
