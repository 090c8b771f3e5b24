"""The interface of an agent: a policy that actors run, and a learner that ranks run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
from gymnasium import Space
from pydantic import Field, PositiveInt

from rollcast.accel.backend import Backend
from rollcast.agents.common.layout import Inventory, Place
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.common.team_settings import Frozen, SelfPlayConfig, TeamName
from rollcast.proto.description import Description
from rollcast.proto.spaces import MAX_SET_SIZE, Leaves, mask_size
from rollcast.runtime.config import CodeName, OneOrMore, Section, Trait
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.stopwatch import Stopwatch

NamedArrays = dict[str, np.ndarray]
SetSize = Annotated[int, Field(ge=1, le=MAX_SET_SIZE)]
MAX_SIMULATIONS = 100_000
_DEFAULT_SET_SIZE = 64


def copy_arrays(source: NamedArrays, into: NamedArrays) -> None:
    for name, array in into.items():
        array[...] = source[name]


class AgentConfig(Section):
    """The settings that every agent has. Batch sizes are totals over all ranks."""

    name: Annotated[CodeName, Trait.MAY_CHANGE_IN_TEST, Trait.FIXED_IN_RUN]
    unroll: Annotated[PositiveInt, Trait.FIXED_IN_RUN] = 32
    """Steps that each environment takes in a round."""
    minibatch: Annotated[PositiveInt | None, Trait.FIXED_IN_RUN] = None
    """Steps in one gradient update. None means a whole round."""
    schedule_steps: PositiveInt | None = None
    """The length of every schedule, in steps. None means `training.steps`."""
    max_set_size: Annotated[SetSize | None, Trait.MAY_CHANGE_IN_TEST, Trait.FIXED_IN_RUN] = None
    """The most elements in a Sequence. None means 64 or, with `points_at`, one for each action."""
    points_at: Annotated[str | None, Trait.FIXED_IN_RUN] = None
    """The key of a Sequence whose elements the Discrete actions choose: action i is element i."""
    teams: Annotated[dict[TeamName, OneOrMore[str]], Trait.FIXED_IN_RUN] = {}
    """Patterns of players' names, by team. If empty, players with the same spaces are a team."""
    frozen: Annotated[dict[TeamName, Frozen], Trait.FIXED_IN_RUN] = {}
    self_play: Annotated[SelfPlayConfig, Trait.FIXED_IN_RUN] = SelfPlayConfig()

    @property
    def smallest_share(self) -> int:
        """The fewest steps that a rank's part of a minibatch can have."""
        return 1

    @property
    def envs_per_rank(self) -> int | None:
        """The agent's own default number of environments for each rank, or None if it has none."""
        return None

    @property
    def searches(self) -> bool:
        """Whether actors run a tree search, for which they must step their own environments."""
        return False

    @property
    def lag_bound(self) -> int | None:
        """The most versions by which an asynchronous agent's rollouts may lag. Otherwise None."""
        return None


@dataclass
class Context:
    """A policy's inputs for a group of B environments, besides their observations."""

    rng: np.random.Generator | None
    """The source of exploration noise. None asks for the greedy action."""
    age: np.ndarray
    """[B], the steps since each episode began."""
    place: np.ndarray
    """[B], each environment's position among all those of the run, scaled from 0 to 1."""
    memory: NamedArrays = field(default_factory=dict)
    """The policy's own [B, ...] arrays. It starts empty, and is carried between rollouts."""
    simulator: Any = None
    """For a policy that searches, the group's `Simulator`."""
    envs: np.ndarray | None = None
    """[B], each row's environment in its group."""


class Policy(ABC):
    """Chooses actions, with one version of the weights."""

    @abstractmethod
    def act(self, observation: Leaves, context: Context) -> tuple[Leaves, NamedArrays]:
        """Return the action for [B, stack, ...] leaves, and [B, ...] arrays to record with it."""

    def review(self, rollout: Rollout) -> NamedArrays:
        """Return extra [T, B, ...] arrays to record with a finished rollout, such as TD errors."""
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
    """The device, collective and seed that one rank gives its learner."""

    backend: Backend
    collective: Collective
    seed: int
    envs: int
    """How many environments each rank has."""
    replay_backend: Backend | None = None
    """The backend for the sum tree of prioritised replay, if that is not `backend`."""
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    lag: int = 0
    """The number of rounds that still act with older weights after new ones are published."""

    def columns(self, rollout: Rollout) -> np.ndarray:
        """Return the indexes of a rollout's environments among this rank's."""
        size = rollout.reward.shape[1]
        return rollout.group // self.collective.size * size + np.arange(size)


class UpdateError(RollcastError):
    """An error that ends learning. Every rank raises it at the same point."""


class DivergedError(UpdateError):
    """The weights or gradients have diverged, perhaps over several rounds."""

    def __init__(self, sign: str, is_sound: bool) -> None:
        super().__init__(
            f"{sign}, so training stopped. Lower agent.lr, or scale the environment's observations "
            "and rewards down."
        )
        self.is_sound = is_sound
        """Whether the learner's state is still finite and of an ordinary size."""


class Learner(ABC):
    """Updates the weights from rollouts. Each rank has one."""

    update_path = ""
    """A description of how updates are computed, which is printed when the run starts."""

    @abstractmethod
    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        """Learn from this rank's share of a round, `steps` into the run. Return metrics."""

    def observe(self, rollouts: Sequence[Rollout], steps: int) -> None:
        """Take in a round without changing any weight, so that the next `update` follows on."""
        before = {name: array.copy() for name, array in self.state().items()}
        self.update(rollouts, steps)
        self.restore(before, steps)

    @abstractmethod
    def weights(self) -> NamedArrays:
        """Return a copy of the arrays that a policy is built from."""

    def kept_weights(self) -> NamedArrays | None:
        """Return the weights to save and test, or None if those are the actors' `weights()`."""
        return None

    @abstractmethod
    def state(self) -> NamedArrays:
        """Return the arrays to checkpoint, which must be the same on every rank.

        `parameters` is the flat buffer.
        """

    def layout(self) -> dict[str, Place]:
        """Return where each named tensor lies in `parameters`, if that is known."""
        return {}

    def expect(self, state: NamedArrays) -> None:  # noqa: B027
        """Prepare to `restore` a checkpoint's `state`, by arranging the arrays as it has them."""

    def restore(self, state: NamedArrays, steps: int) -> None:
        """Load a checkpoint's `state`. This default works if `state()` returns the live arrays."""
        copy_arrays(state, into=self.state())

    def experience(self, column: int) -> NamedArrays:
        """Return the replay buffer's contents for one of this rank's environments."""
        return {}

    def restore_experience(self, column: int, experience: NamedArrays) -> None:  # noqa: B027
        """Load what `experience` returned. Raise ValueError if it does not fit the buffer."""

    def unfinished(self) -> NamedArrays | None:
        """Return this rank's other state between rounds, such as running returns, for a resume.

        Return {} if there is nothing. None means that it is not known, so no resume is exact.
        """
        return None

    def restore_unfinished(self, unfinished: NamedArrays) -> None:  # noqa: B027
        """Load what `unfinished` returned. It is called last, and only if the episodes go on."""


C = TypeVar("C", bound=AgentConfig)


class Agent(ABC, Generic[C]):
    """An algorithm, which makes policies and learners.

    Every process builds its own copy, from the settings and the spaces alone.
    """

    Config: ClassVar[type[Any]]
    heavy = False
    """Whether the learner is costly enough to gain from every core, or from a GPU."""

    def __init__(self, config: C, description: Description) -> None:
        self.config = config
        pointed = config.points_at and mask_size(description.action_space)
        size = config.max_set_size or min(pointed or _DEFAULT_SET_SIZE, MAX_SET_SIZE)
        self.description = description.with_max_set_size(size)

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        """Return whether the agent can act in this space."""
        return True

    @property
    def uses_threads(self) -> bool:
        """Whether the learner gets a thread for each core by default."""
        return self.heavy

    def inventory(self) -> Inventory:
        """Return the parameters' roles and the buffers of newly built networks, if known."""
        return Inventory()

    def buffer_bytes(self) -> int:
        """Return the bytes that the full replay buffers take, over all ranks."""
        return 0

    @abstractmethod
    def policy(self, backend: Backend, weights: NamedArrays) -> Policy:
        """Return a policy that acts with one version of a learner's `weights()`."""

    def rollout_policy(self, backend: Backend, weights: NamedArrays) -> Policy:
        """Return the policy that collects rollouts. In self-play, it plays past versions too."""
        return self.policy(backend, weights)

    def recorded_acting(self) -> NamedArrays | None:
        """Return arrays that, with the weights, let an actor act without this agent's code."""
        return None

    @abstractmethod
    def learner(self, rank: Rank) -> Learner:
        """Return one rank's learner, with new weights that are the same on every rank."""
