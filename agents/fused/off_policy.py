"""The loop of updates that the fused replay learners share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from rollcast.agents.common.interface import NamedArrays
from rollcast.agents.fused.synced_optimizer import restore_arrays
from rollcast.agents.learning.metrics import mean_metrics
from rollcast.agents.learning.replay import Batch
from rollcast.agents.learning.replay_learner import ReplayLearner
from rollcast.proto.spaces import leaf_bytes

_READ_BYTES = 1 << 16


class FusedReplayLearner(ReplayLearner):
    @abstractmethod
    def learn(
        self, batch: Batch, weight: np.ndarray, lr: float, rng: np.random.Generator
    ) -> tuple[dict[str, float], np.ndarray]:
        """Take one update. Return its metrics, and each step's temporal-difference error."""

    def restore(self, state: NamedArrays, steps: int) -> None:
        restore_arrays(self.rank.backend, self.state(), state)
        super().restore(state, steps)

    def run_updates(
        self, count: int, size: int, steps: int, rng: np.random.Generator
    ) -> dict[str, float]:
        config = self.agent.config
        priorities = self.priorities
        stopwatch = self.rank.stopwatch
        history = []
        lr = config.scheduled("lr", steps)
        beta = self.priority_beta(steps)
        weight = np.ones(size, np.float32)
        uniform_batches = self._uniform_batches(count, size, rng)
        for _ in range(count):
            with stopwatch("replay sample"):
                if priorities:
                    slots, weight = priorities.sample(size, rng, beta)
                    batch = self.replay.read(slots, config.n_step, config.gamma)
                else:
                    batch = next(uniform_batches)
            metrics, errors = self.learn(batch, weight, lr, rng)
            history.append(metrics)
            if priorities:
                with stopwatch("replay update"):
                    priorities.update(slots, errors)
        return mean_metrics(history)

    def _uniform_batches(self, count: int, size: int, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield uniform batches. Small ones are read together, to spread NumPy's cost per call."""
        config = self.agent.config
        description = self.agent.description
        batch_bytes = size * description.stack * sum(leaf_bytes(description.observation_leaves))
        batches_per_read = max(1, _READ_BYTES // batch_bytes)
        for first in range(0, count, batches_per_read):
            slots = self.replay.sample(size * min(batches_per_read, count - first), rng)
            yield from self.replay.read(slots, config.n_step, config.gamma).split(size)
