"""What replay learners share: storing each round, and counting the updates that are due."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from rollcast.agents.common.interface import Learner, NamedArrays, Rank
from rollcast.agents.common.rollout import Rollout, concatenate_rollouts
from rollcast.agents.learning.hindsight import RelabelledGoals
from rollcast.agents.learning.priorities import Priorities
from rollcast.agents.learning.replay import Replay
from rollcast.agents.learning.statistics import Statistics
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.seeding import stream

if TYPE_CHECKING:
    from rollcast.agents.common.off_policy import OffPolicy, OffPolicyConfig


def updates_due(steps: int, config: OffPolicyConfig) -> int:
    """Return the total number of updates that `steps` steps call for.

    It depends on nothing else, and actors wait for the resulting weights, so the ratio is exact.
    """
    return math.floor(max(0, steps - config.warmup_steps) * config.updates_per_step)


def _check_relabels(description: Description) -> None:
    if not (description.relabels and description.goal_leaves):
        raise RollcastError(
            f"agent.hindsight cannot relabel {description}. It needs a Dict observation with an "
            "achieved_goal and a desired_goal of one shape, and a method compute_reward("
            "achieved_goal, desired_goal, info). A server must be a recent `envserver`, and a "
            "native vector environment needs environment.vectorize=scalar."
        )


class ReplayLearner(Learner):
    """A learner that stores its rank's steps, and samples its share of each batch from them."""

    def __init__(self, agent: OffPolicy, rank: Rank) -> None:
        self.agent = agent
        self.rank = rank
        self.steps = 0
        self._empty_at = 0
        """The steps at which the buffer was empty: 0, unless a run was resumed without it."""
        config = agent.config
        stack = agent.description.stack
        rows = config.buffer_size // (rank.envs * rank.collective.size)
        rows = max(rows, Replay.min_rows(config.unroll, stack))
        hindsight = None
        if config.hindsight:
            _check_relabels(agent.description)
            hindsight = RelabelledGoals(rows, rank.envs, config.hindsight_goals, agent.description)
        self.replay = Replay(rows, rank.envs, stack, hindsight)
        self.statistics = Statistics(agent, rank)
        self.priorities = self.make_priorities(rows * rank.envs) if config.prioritized else None

    @property
    @abstractmethod
    def updates(self) -> int:
        """The number of gradient updates so far."""

    @abstractmethod
    def run_updates(
        self, count: int, size: int, steps: int, rng: np.random.Generator
    ) -> dict[str, float]:
        """Take `count` updates, each on `size` of this rank's steps. Return their mean metrics.

        `steps` came before this round, and set the schedules.
        """

    def make_priorities(self, slots: int) -> Priorities:
        config = self.agent.config
        tree = (self.rank.replay_backend or self.rank.backend).sum_tree(slots, config.fanout)
        return Priorities(tree, config.priority_alpha)

    def priority_beta(self, steps: int) -> float:
        config = self.agent.config
        return config.priority_beta + (1 - config.priority_beta) * config.progress(steps)

    def goal_choices(self, count: int, size: int, steps: int) -> np.ndarray | None:
        """Return which relabelled goal each step of each batch gets, with -1 for the real one."""
        if not self.replay.hindsight:
            return None
        rng = stream(self.rank.seed, "hindsight", self.rank.collective.rank, steps)
        return rng.integers(-1, self.agent.config.hindsight_goals, (count, size))

    def acting_state(self) -> NamedArrays:
        """Return what a policy needs to know besides its parameters."""
        tables = {name: table.copy() for name, table in self.statistics.state().items()}
        return tables | self.exploration()

    def exploration(self) -> NamedArrays:
        config = self.agent.config
        warming_up = config.random_warmup and self.steps < config.warmup_steps
        if isinstance(self.agent.description.action_space, spaces.Discrete):
            return {"epsilon": np.array([1.0 if warming_up else self.agent.epsilon(self.steps)])}
        return {"warming_up": np.array([warming_up])}

    def restore(self, state: NamedArrays, steps: int) -> None:
        """Go on from `steps`. A subclass also loads its own part of `state`."""
        self.statistics.restore(state)
        self.steps = steps
        self._empty_at = steps

    def experience(self, column: int) -> NamedArrays:
        saved = self.replay.export(column)
        if not saved:
            return {}
        if self.priorities:
            saved |= self.priorities.export(self.replay.filled_slots(column))
        return saved | {"empty_at": np.array([self._empty_at])}

    def restore_experience(self, column: int, experience: NamedArrays) -> None:
        self.replay.restore(column, experience)
        self._empty_at = int(experience["empty_at"][0])
        if self.priorities:
            self.priorities.restore(self.replay.filled_slots(column), experience)

    def unfinished(self) -> NamedArrays | None:
        return self.statistics.unfinished()

    def restore_unfinished(self, unfinished: NamedArrays) -> None:
        self.statistics.restore_unfinished(unfinished)

    def store(self, rollout: Rollout) -> None:
        slots, emptied = self.replay.insert(rollout, self.rank.columns(rollout))
        if self.priorities:
            self.priorities.insert(slots, emptied, rollout.recorded.get("error"))

    def _update_statistics(self, rollouts: Sequence[Rollout]) -> None:
        self.statistics.rewards(rollouts)  # which updates their scale
        if not self.statistics.tables:
            return
        rollout = concatenate_rollouts(rollouts)
        self.statistics.add_observations(rollout, len(rollouts))
        if hindsight := self.replay.hindsight:  # the real goal may never vary, and the others do
            self.statistics.add_observations(hindsight.as_if_achieved(rollout), len(rollouts))

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        config = self.agent.config
        collective = self.rank.collective
        with self.rank.stopwatch("replay insert"):
            for rollout in rollouts:
                self.store(rollout)
            self._update_statistics(rollouts)
        self.steps = steps + collective.size * sum(rollout.steps for rollout in rollouts)

        size = config.minibatch // collective.size
        done = updates_due(steps - self._empty_at, config)
        count = updates_due(self.steps - self._empty_at, config) - done
        rng = stream(self.rank.seed, "replay", collective.rank, steps)
        metrics = self.run_updates(count, size, steps, rng) if count else {}
        epsilon = self.exploration().get("epsilon")
        if epsilon is not None and not np.any(self.agent.epsilon_by_env(np.zeros(1))):
            metrics["rollout/exploration_rate"] = float(epsilon[0])
        return metrics | {
            "train/learning_rate": config.scheduled("lr", steps),
            "train/n_updates": self.updates,
            "train/samples": size * count,
        }
