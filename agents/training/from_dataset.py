"""The learner of `Offline` agents. Every rank holds the whole data set, and samples its share."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rollcast.agents.common.interface import Rank
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.data.replay import Replay
from rollcast.agents.training.learner import TorchLearner
from rollcast.agents.training.steps import Step, Tensors
from rollcast.agents.training.tensor_replay import TensorReplay, fits_on_device
from rollcast.runtime.seeding import stream


class DatasetLearner(TorchLearner):
    def __init__(self, agent: Any, rank: Rank) -> None:
        super().__init__(agent, rank)
        episodes = agent.episodes()
        stack = agent.description.stack
        rows = sum(len(episode.reward) + 1 for episode in episodes) + stack + 1
        self._replay = Replay(rows, 1, stack)
        for episode in episodes:
            self._replay.insert(episode, np.zeros(1, np.int64))
            self.statistics.add_observations(episode, 1)
        size = sum(ring.nbytes for ring in self._replay.rings().values())
        on_device = fits_on_device(self.trainer, size)
        self._tensors = TensorReplay(self._replay, self.trainer, stack, on_device, rank.backend)
        self._tensors.mark_changed(np.arange(rows))
        self._tensors.refresh()

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        """Take the updates that the round's steps call for. The rollouts are only counted."""
        config = self.agent.config
        trainer = self.trainer
        collective = self.rank.collective
        after = steps + collective.size * sum(rollout.reward.size for rollout in rollouts)
        rate = config.updates_per_step
        count = math.floor(after * rate) - math.floor(steps * rate)
        size = config.minibatch // collective.size
        rng = stream(self.rank.seed, "dataset", collective.rank, steps)
        slots = self._replay.sample(count * size, rng).reshape(count, size)
        with trainer.round(steps, self.statistics.tables):
            given = {"slots": self._tensors.like_slots(slots)}
            trainer.run([Step("dataset", self._step)] * count, given)
            self.log_std()
            metrics = trainer.finish_round()
        return self.common_metrics(steps, count * size) | metrics

    def _step(self, given: Tensors) -> None:
        trainer = self.trainer
        rewards = partial(self.agent.rewards, trainer.nets)
        batch = self._tensors.read(given["slots"], 1, self.agent.config.gamma, rewards)
        trainer.minimize(batch, trainer.losses)
