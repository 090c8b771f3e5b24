"""The learner of `Offline` agents. Every rank holds the whole data set, and samples its share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from rollcast.agents.autograd.on_policy import PolicyLearner
from rollcast.agents.autograd.replay import TensorReplay, fits_on_device
from rollcast.agents.common.interface import Rank
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.learning.replay import Replay
from rollcast.runtime.seeding import stream

if TYPE_CHECKING:
    from rollcast.agents.common.offline import Offline


class DatasetLearner(PolicyLearner):
    agent: Offline

    def __init__(self, agent: Offline, rank: Rank) -> None:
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
        self._tensors = TensorReplay(self._replay, self.trainer, stack, on_device)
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
        with trainer.round(steps):
            self._tensors.use_statistics(self.statistics.state())
            trainer.set_training_mode(True)
            for row in self._tensors.like_slots(slots):
                trainer.run("dataset", partial(self._step, trainer.device.keep("slots", row)))
                if trainer.has_halted():
                    break
            self._log_std()
            metrics = trainer.finish_round()
        return metrics | self._common_metrics(steps, count * size)

    def _step(self, slots: Tensor) -> None:
        rewards = partial(self.agent.rewards, self.trainer.nets)
        batch = self._tensors.read(slots, 1, self.agent.config.gamma, rewards)
        self.trainer.minimize(batch, self.trainer.losses)
