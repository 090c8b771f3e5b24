"""The learner of `OnPolicy` agents that learn from whole episodes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from rollcast.agents.common.batch import Batch, Info
from rollcast.agents.common.interface import NamedArrays, Rank
from rollcast.agents.common.rollout import Rollout, merge_time_and_envs
from rollcast.agents.data.monte_carlo import EpisodeBuffer
from rollcast.agents.training.from_rounds import StoringLearner
from rollcast.agents.training.steps import Step, Tensors
from rollcast.proto.codec import prefixed, unprefixed

_CHUNK_SIZES = 512, 64, 8, 1
"""The sizes of the chunks that go through the network. A few sizes make up any number of steps."""


class EpisodeLearner(StoringLearner):
    """Keeps steps on the host until their returns are known, then takes one step on them all."""

    def __init__(self, agent: Any, rank: Rank) -> None:
        super().__init__(agent, rank)
        self._episodes = EpisodeBuffer(rank.collective)
        self._metrics: dict[str, float] = {}
        self._gradients: Tensors = {}

    def restore(self, state: NamedArrays, steps: int) -> None:
        super().restore(state, steps)
        self._episodes.updated_at = steps

    def unfinished(self) -> NamedArrays | None:
        others = super().unfinished()
        return None if others is None else others | self._episodes.unfinished()

    def restore_unfinished(self, unfinished: NamedArrays) -> None:
        super().restore_unfinished(unfinished)
        self._episodes.restore_unfinished(unfinished)

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        trainer = self.trainer
        config = self.agent.config
        stored = self.store(rollouts)[1]
        with trainer.round(steps, self.statistics.tables):
            self.follow_statistics([np.arange(stored.unroll * stored.envs)])
            trainer.run([Step(("rewards", stored.unroll), self._replace_rewards, False)], {})
            rewards = trainer.device.download(stored.whole().reward).copy()
            for rollout, reward in zip(rollouts, np.hsplit(rewards, len(rollouts)), strict=True):
                recorded = rollout.recorded
                kept = {"sample": recorded["sample"], "behavior_log_prob": recorded["log_prob"]}
                kept |= prefixed("info", {key: rollout.info(key) for key in config.info_keys})
                kept = {name: merge_time_and_envs(x) for name, x in kept.items()}
                self._episodes.add(replace(rollout, reward=reward), kept, config)
            if finished := self._episodes.take(rollouts, steps, config):
                self._learn(finished)
            self.log_std()
            self._metrics |= trainer.finish_round()
        return (
            self.common_metrics(steps, len(finished["return"]) if finished else 0) | self._metrics
        )

    def _replace_rewards(self, _: Tensors) -> None:
        assert self._stored
        self._stored.replace_rewards()
        self.trainer.metrics.add_pending()

    def _learn(self, finished: NamedArrays) -> None:
        """Update on finished steps. Their number varies, so the gradient is summed over chunks."""
        trainer = self.trainer
        upload = trainer.device.upload
        size = len(finished["return"])
        mean_size = float(self.rank.collective.gather(np.array([size])).mean())
        if not mean_size:
            return
        names = ["behavior_log_prob", *(x for x in finished if x.startswith("info."))]
        fields = {name: upload(finished[name]) for name in names}
        fields["action"] = upload(finished["sample"])
        fields["returns"] = upload(finished["return"].astype(np.float32))
        fields |= self.agent.targets(trainer.nets, self._batch(fields))
        trainer.metrics.add_pending()
        leaves = {name: x for name, x in finished.items() if name.startswith("observation.")}
        fields |= {name: upload(leaf) for name, leaf in leaves.items()}
        fields = {name: tensor.contiguous() for name, tensor in fields.items()}
        example = {name: x.new_zeros(2, *x.shape[1:]) for name, x in fields.items()}
        trainer.find_helpers(partial(self._add_gradient, ""), example)
        for loss, parameters in trainer.sizes().items():
            if len(self._gradients.get(loss, ())) != parameters:
                self._gradients[loss] = torch.zeros(parameters, device=trainer.device.device)
            first = 0
            for chunk in _CHUNK_SIZES:
                count = (size - first) // chunk
                rows = slice(first, first := first + count * chunk)
                given = {
                    name: x[rows].view(count, chunk, *x.shape[1:]) for name, x in fields.items()
                }
                # With this share, the mean over the ranks is one over all their steps.
                given["share"] = fields["returns"].new_full((count,), chunk / mean_size)
                step = Step((loss, chunk), partial(self._add_gradient, loss), False)
                trainer.run([step._replace(is_shared=False)] * count, given)
            trainer.run([Step(("apply", loss), partial(self._apply, loss), False)], {})

    def _batch(self, tensors: Tensors) -> Batch:
        named: Any = tensors
        plain = {name: x for name, x in tensors.items() if "." not in name}
        leaves: Any = list(unprefixed("observation", named).values())
        readers = {"observation": partial(self.trainer.preprocess, leaves)} if leaves else {}
        return Batch(readers, **plain, info=Info(unprefixed("info", named)))  # type: ignore[arg-type]

    def _add_gradient(self, loss: str, given: Tensors) -> None:
        trainer = self.trainer
        batch = self._batch({k: x for k, x in given.items() if k not in ("share", "key")})
        self._gradients[loss] += given["share"] * trainer.gradient(loss, batch)
        trainer.metrics.add_pending(given["share"])

    def _apply(self, loss: str, _: Tensors) -> None:
        self.trainer.apply(loss, self._gradients[loss].clone())
        self._gradients[loss].zero_()
