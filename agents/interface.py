"""What an agent is: a policy that actors run, and a learner that ranks run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
from gymnasium import Space
from pydantic import PositiveInt

from rollcast.accel.backend import Backend
from rollcast.agents.rollout import Rollout
from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves
from rollcast.runtime.config import CodeName, Section, Trait
from rollcast.runtime.stopwatch import Stopwatch

NamedArrays = dict[str, np.ndarray]


class AgentConfig(Section):
    """The settings that the rest of Rollcast reads. Batch sizes are totals over all ranks."""

    name: Annotated[CodeName, Trait.MAY_CHANGE_IN_TEST]
    unroll: PositiveInt = 32
    """Steps that each environment takes in a round."""
    minibatch: PositiveInt | None = None
    """None learns from a whole round at once."""
    schedule_steps: PositiveInt | None = None
    """The steps over which schedules run. None follows `training.steps`."""

    @property
    def smallest_share(self) -> int:
        """The fewest steps that a rank's part of a minibatch can have."""
        return 1

    @property
    def lag_bound(self) -> int | None:
        """For an agent that runs free, how many versions old a rollout may be."""
        return None


@dataclass
class Context:
    """What a policy knows of a group, besides its observations."""

    rng: np.random.Generator | None
    """None asks for the best action rather than a sampled one."""
    age: np.ndarray
    """[B], the steps since each episode began."""
    place: np.ndarray
    """[B], where each environment stands among all those of the run, from 0 to 1."""
    memory: NamedArrays = field(default_factory=dict)
    """The policy's own, [B, ...] each. It starts empty, and is carried between rollouts."""


class Policy(ABC):
    @abstractmethod
    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        """Take [B, stack, ...] leaves. Return the action, and what the learner should be told."""

    def review(self, rollout: Rollout) -> NamedArrays:
        """Return any more to record that takes the whole rollout to work out."""
        return {}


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


@dataclass(frozen=True)
class Rank:
    """Where a learner runs."""

    backend: Backend
    collective: Collective
    seed: int
    envs: int
    """How many environments each rank has."""
    replay_backend: Backend | None = None
    """Where priorities are kept, if not on `backend`."""
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def columns(self, rollout: Rollout) -> np.ndarray:
        """Return which of this rank's environments a rollout's are."""
        size = rollout.reward.shape[1]
        return rollout.group // self.collective.size * size + np.arange(size)


class Learner(ABC):
    @abstractmethod
    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        """Learn from this rank's share of a round, `steps` into the run. Return metrics."""

    @abstractmethod
    def weights(self) -> NamedArrays:
        """Return a copy of what a policy needs."""

    @abstractmethod
    def state(self) -> NamedArrays:
        """Return all that is learned, the same on every rank. `parameters` is the flat buffer."""

    def restore(self, state: NamedArrays, steps: int) -> None:
        """Go on from a checkpoint's `state`. This will do if `state()` gives the live arrays."""
        for name, array in self.state().items():
            array[...] = state[name]

    def experience(self, column: int) -> NamedArrays:
        """Return what replay holds of one of this rank's environments."""
        return {}

    def restore_experience(self, column: int, experience: NamedArrays) -> None:  # noqa: B027
        """Undo `experience`. Raise ValueError if it does not fit."""


C = TypeVar("C", bound=AgentConfig)


class Agent(ABC, Generic[C]):
    """Built alike in every process, from the settings and the spaces alone."""

    Config: ClassVar[type[Any]]
    heavy = False
    """Whether its learner gains from having every core."""

    def __init__(self, config: C, description: Description) -> None:
        self.config = config
        self.description = description

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        return True

    def buffer_bytes(self) -> int:
        """The memory that its replay will come to take, over all ranks."""
        return 0

    @abstractmethod
    def policy(self, backend: Backend, weights: NamedArrays) -> Policy: ...

    @abstractmethod
    def learner(self, rank: Rank) -> Learner: ...
