"""What replay agents share: storing each round, and then running the updates that are due."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Literal, TypeVar

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from rollcast.agents.common.interface import Learner, NamedArrays, Rank
from rollcast.agents.common.neural import NeuralAgent, NeuralConfig
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.fused.synced_optimizer import restore_arrays
from rollcast.agents.learning.metrics import mean_metrics
from rollcast.agents.learning.priorities import Priorities
from rollcast.agents.learning.replay import SLOT_OVERHEAD_BYTES, Batch, Replay
from rollcast.proto.spaces import leaf_bytes
from rollcast.runtime.config import Fraction
from rollcast.runtime.seeding import stream

_READ_BYTES = 1 << 16
_TREE_BYTES = 24
"""The most that the sum tree takes for a slot: its leaf, and its share of the nodes above."""


class OffPolicyConfig(NeuralConfig):
    unroll: PositiveInt = 4
    minibatch: PositiveInt = 256
    activation: Literal["tanh", "relu"] = "relu"
    max_grad_norm: PositiveFloat | None = 10.0
    buffer_size: PositiveInt = 1_000_000
    warmup_steps: NonNegativeInt = 1000
    """Steps of random actions, before the first update."""
    updates_per_step: PositiveFloat = 1.0
    n_step: PositiveInt = 1
    prioritized: bool = False
    priority_alpha: Fraction = 0.6
    priority_beta: Fraction = 0.4
    """The importance-sampling exponent at the start. It rises to 1 over the schedule."""
    fanout: int = Field(default=16, ge=2, le=1024)


def updates_due(steps: int, config: OffPolicyConfig) -> int:
    """Return the total number of updates that `steps` steps call for.

    It depends on nothing else, and actors wait for the resulting weights, so the ratio is exact.
    """
    return math.floor(max(0, steps - config.warmup_steps) * config.updates_per_step)


C = TypeVar("C", bound=OffPolicyConfig)


class OffPolicyAgent(NeuralAgent[C]):
    def buffer_bytes(self) -> int:
        leaves = self.description.observation_leaves + self.description.action_leaves
        slot = sum(leaf_bytes(leaves))
        slot += SLOT_OVERHEAD_BYTES + _TREE_BYTES * self.config.prioritized
        return self.config.buffer_size * slot


class ReplayLearner(Learner):
    """A learner that stores its rank's steps, and samples its share of each batch from them."""

    def __init__(self, agent: OffPolicyAgent, rank: Rank) -> None:
        self.agent = agent
        self.rank = rank
        self.steps = 0
        self._empty_at = 0
        """The steps at which the buffer was empty: 0, unless a run was resumed without it."""
        config = agent.config
        stack = agent.description.stack
        rows = config.buffer_size // (rank.envs * rank.collective.size)
        rows = max(rows, Replay.min_rows(config.unroll, stack))
        self._replay = Replay(rows, rank.envs, stack)
        self._priorities = None
        if config.prioritized:
            tree = (rank.replay_backend or rank.backend).sum_tree(rows * rank.envs, config.fanout)
            self._priorities = Priorities(tree, config.priority_alpha)

    @property
    def warming_up(self) -> bool:
        return self.steps < self.agent.config.warmup_steps

    @property
    @abstractmethod
    def updates(self) -> int:
        """The number of gradient updates so far."""

    @abstractmethod
    def learn(
        self, batch: Batch, weight: np.ndarray, lr: float, rng: np.random.Generator
    ) -> tuple[dict[str, float], np.ndarray]:
        """Take one update. Return its metrics, and each step's temporal-difference error."""

    def restore(self, state: NamedArrays, steps: int) -> None:
        restore_arrays(self.rank.backend, self.state(), state)
        self.steps = steps
        self._empty_at = steps

    def experience(self, column: int) -> NamedArrays:
        saved = self._replay.export(column)
        if not saved:
            return {}
        if self._priorities:
            saved |= self._priorities.export(self._replay.filled_slots(column))
        return saved | {"empty_at": np.array([self._empty_at])}

    def restore_experience(self, column: int, experience: NamedArrays) -> None:
        self._replay.restore(column, experience)
        self._empty_at = int(experience["empty_at"][0])
        if self._priorities:
            self._priorities.restore(self._replay.filled_slots(column), experience)

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        config = self.agent.config
        collective = self.rank.collective
        priorities = self._priorities
        stopwatch = self.rank.stopwatch
        with stopwatch("replay insert"):
            for rollout in rollouts:
                slots, emptied = self._replay.insert(rollout, self.rank.columns(rollout))
                if priorities:
                    priorities.insert(slots, emptied, rollout.recorded.get("error"))
        self.steps = steps + collective.size * sum(rollout.reward.size for rollout in rollouts)

        size = config.minibatch // collective.size
        history = []
        lr = config.scheduled(config.lr, config.lr_schedule, steps)
        beta = config.priority_beta + (1 - config.priority_beta) * config.progress(steps)
        rng = stream(self.rank.seed, "replay", collective.rank, steps)
        weight = np.ones(size, np.float32)
        done = updates_due(steps - self._empty_at, config)
        due = updates_due(self.steps - self._empty_at, config)
        uniform_batches = self._uniform_batches(due - done, size, rng)
        for _ in range(done, due):
            with stopwatch("replay sample"):
                if priorities:
                    slots, weight = priorities.sample(size, rng, beta)
                    batch = self._replay.read(slots, config.n_step, config.gamma)
                else:
                    batch = next(uniform_batches)
            metrics, errors = self.learn(batch, weight, lr, rng)
            history.append(metrics)
            if priorities:
                with stopwatch("replay update"):
                    priorities.update(slots, errors)
        return mean_metrics(history) | {
            "train/learning_rate": lr,
            "train/n_updates": self.updates,
            "train/samples": size * len(history),
        }

    def _uniform_batches(self, count: int, size: int, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield uniform batches. Small ones are read together, to spread NumPy's cost per call."""
        config = self.agent.config
        description = self.agent.description
        batch_bytes = size * description.stack * sum(leaf_bytes(description.observation_leaves))
        batches_per_read = max(1, _READ_BYTES // batch_bytes)
        for first in range(0, count, batches_per_read):
            slots = self._replay.sample(size * min(batches_per_read, count - first), rng)
            yield from self._replay.read(slots, config.n_step, config.gamma).split(size)
