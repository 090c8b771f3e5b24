"""What the fused learners of PPO, A2C, IMPALA and REINFORCE share."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from rollcast.agents.common.interface import Learner, NamedArrays, Rank
from rollcast.agents.fused.distributions import Distribution, distribution_for
from rollcast.agents.fused.synced_optimizer import (
    SyncedOptimizer,
    pull_arrays,
    restore_arrays,
    synced_initial_parameters,
)
from rollcast.agents.learning.statistics import Statistics
from rollcast.agents.networks import architectures
from rollcast.proto.codec import prefixed

if TYPE_CHECKING:
    from rollcast.agents.common.on_policy import OnPolicy


class StochasticLearner(Learner):
    """A base class that holds the model, its optimiser and the observations' statistics."""

    def __init__(self, agent: OnPolicy, rank: Rank) -> None:
        self.agent = agent
        self.rank = rank
        space = agent.description.action_space
        self.distribution: Distribution = distribution_for(space)(space)
        self.network = architectures.policy_and_value(agent)
        self.parameters = synced_initial_parameters(rank, self.network)
        self.model = rank.backend.model(self.network, self.parameters)
        self.optimizer = SyncedOptimizer(rank, agent, self.parameters)
        self.statistics = Statistics(agent, rank)
        self._acting_size = self.network.first_head().size

    def common_metrics(self, steps: int, samples: int) -> dict[str, float]:
        metrics = {
            "train/learning_rate": self.agent.config.scheduled("lr", steps),
            "train/n_updates": self.optimizer.count,
            "train/samples": samples,
        }
        if self.distribution.constants:
            log_std = self.parameters[self.network.span("head.0.constants")]
            self.rank.backend.pull(log_std)
            metrics["train/std"] = float(np.exp(log_std).mean())
        return metrics

    def weights(self) -> NamedArrays:
        acting = {"parameters": self.parameters[: self._acting_size], **self.statistics.tables}
        return {
            name: array.copy() for name, array in pull_arrays(self.rank.backend, acting).items()
        }

    def state(self) -> NamedArrays:
        optimizer = prefixed("optimizer", self.optimizer.state)
        state = {"parameters": self.parameters, **optimizer, **self.statistics.state()}
        return pull_arrays(self.rank.backend, state)

    def restore(self, state: NamedArrays, steps: int) -> None:
        restore_arrays(self.rank.backend, self.state(), state)

    def unfinished(self) -> NamedArrays | None:
        return self.statistics.unfinished()

    def restore_unfinished(self, unfinished: NamedArrays) -> None:
        self.statistics.restore_unfinished(unfinished)
