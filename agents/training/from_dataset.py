"""The learner of `Offline` agents. Every rank holds the whole data set, and samples its share."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from rollcast.agents.common.batch import Batch
from rollcast.agents.common.interface import Rank
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.data.replay import Replay
from rollcast.agents.training.learner import TorchLearner
from rollcast.agents.training.steps import Step, Tensors
from rollcast.agents.training.tensor_replay import TensorReplay, fits_on_device
from rollcast.runtime.seeding import stream

_HELD_OUT_PARTS = 10
"""The number of equal parts whose ends are held out, since neighbouring steps are too alike."""
_HELD_OUT_BATCHES = 8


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
            self.statistics.rewards([episode])  # which updates their scale
        size = sum(ring.nbytes for ring in self._replay.rings().values())
        on_device = fits_on_device(self.trainer, size)
        self._tensors = TensorReplay(self._replay, self.trainer, stack, on_device, rank.backend)
        self._tensors.mark_changed(np.arange(rows))
        self._tensors.refresh()
        slots = self._replay.filled_slots(0)
        part = np.arange(len(slots)) * _HELD_OUT_PARTS % len(slots) / len(slots)
        self._slots = slots[part < 1 - agent.config.held_out]
        self._held_out = slots[part >= 1 - agent.config.held_out]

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
        with trainer.round(steps, self.statistics.tables):
            self._tensors.scale_rewards(self.statistics.reward_scale)
            updates, rates = trainer.plan(count, self._step)
            given = {"slots": self._tensors.like_slots(rng.choice(self._slots, (count, size)))}
            trainer.run(updates, given | {"target_rate": trainer.device.upload(rates)})
            self.log_std()
            metrics = trainer.finish_round()
            if len(self._held_out):
                metrics |= self._held_out_metrics(size)
        return self.common_metrics(steps, count * size) | metrics

    def _held_out_metrics(self, size: int) -> dict[str, float]:
        """Return the losses on held-out steps, which are the same ones in every round."""
        rng = stream(self.rank.seed, "held out", self.rank.collective.rank)
        slots = self._tensors.like_slots(rng.choice(self._held_out, (_HELD_OUT_BATCHES, size)))
        measure = Step("held out", self._measure, is_update=False)
        self.trainer.run([measure] * len(slots), {"slots": slots})
        metrics = self.trainer.finish_round().items()
        return {f"held_out/{name.removeprefix('train/')}": x for name, x in metrics}

    def _step(self, losses: Sequence[str], moves_targets: bool, given: Tensors) -> None:
        rate = given["target_rate"] if moves_targets and self.agent.target_networks else None
        self.trainer.minimize(self._batch(given), losses, rate)

    def _measure(self, given: Tensors) -> None:
        trainer = self.trainer
        batch = self._batch(given)
        for loss in trainer.losses:
            trainer.log(loss, getattr(self.agent, loss)(trainer.nets, batch))
        trainer.metrics.add_pending()

    def _batch(self, given: Tensors) -> Batch:
        rewards = partial(self.agent.rewards, self.trainer.nets)
        batch = self._tensors.read(given["slots"], 1, self.agent.config.gamma, rewards)
        batch.weight = torch.ones(len(given["slots"]), device=self.trainer.device.device)
        return batch
