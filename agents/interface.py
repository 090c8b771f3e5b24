"""What an agent is: a policy that actors run, and a learner that ranks run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
from pydantic import PositiveInt

from rollcast.accel.backend import Backend
from rollcast.agents.features import Features
from rollcast.agents.rollout import Rollout
from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves
from rollcast.runtime.config import Section

Named = dict[str, np.ndarray]


class AgentConfig(Section):
    """The settings that the rest of Rollcast reads. Batch sizes are totals over all ranks."""

    name: str
    unroll: PositiveInt
    """Steps that each environment takes in a round."""
    minibatch: PositiveInt | None = None
    """None learns from a whole round at once."""
    schedule_steps: PositiveInt | None = None
    """The steps over which schedules run. None follows `training.steps`."""


@dataclass
class Context:
    """What a policy knows of a group, besides its observations."""

    rng: np.random.Generator | None
    """None asks for the best action rather than a sampled one."""
    age: np.ndarray
    """[B], the steps since each episode began."""
    memory: Named = field(default_factory=dict)
    """The policy's own, [B, ...] each. It starts empty, and is carried between rollouts."""


class Policy(Protocol):
    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, Named]:
        """Take [B, stack, ...] leaves. Return the action, and what the learner should be told."""


class Collective(Protocol):
    """The ranks that train one model. A call returns once every rank has made it."""

    rank: int
    size: int

    def average(self, flat: np.ndarray) -> None:
        """Overwrite `flat` with its mean across ranks."""

    def broadcast(self, flat: np.ndarray) -> None:
        """Overwrite `flat` with rank 0's."""

    def gather(self, array: np.ndarray) -> np.ndarray:
        """Return every rank's array, stacked in rank order."""


class Learner(Protocol):
    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        """Learn from this rank's groups, in order, `steps` into the run. Return metrics."""

    def weights(self) -> Named:
        """Return a copy of what a policy needs."""

    def state(self) -> Named:
        """Return all that is learned, the same on every rank. `parameters` is the flat buffer."""


C = TypeVar("C", bound=AgentConfig)


class Agent(ABC, Generic[C]):
    """Built alike in every process, from the settings and the spaces alone."""

    Config: ClassVar[type[Any]]

    def __init__(self, config: C, description: Description) -> None:
        self.config = config
        self.description = description
        self.features = Features(description)

    @abstractmethod
    def policy(self, backend: Backend, weights: Named) -> Policy: ...

    @abstractmethod
    def learner(self, backend: Backend, collective: Collective, seed: int) -> Learner: ...
