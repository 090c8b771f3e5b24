"""The learners of `OnPolicy` agents: one that learns from each round, and one from episodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rollcast.agents.autograd.kernels.fused_loss import make_fused_loss
from rollcast.agents.autograd.networks import load_statistics
from rollcast.agents.autograd.stored_round import StoredRound
from rollcast.agents.autograd.trainer import Trainer
from rollcast.agents.common.batch import Batch, check_shape
from rollcast.agents.common.interface import Learner, NamedArrays, Rank
from rollcast.agents.common.rollout import Rollout, concatenate_rollouts, merge_time_and_envs
from rollcast.agents.learning.minibatches import minibatch_rows
from rollcast.agents.learning.monte_carlo import CHUNK_STEPS, EpisodeBuffer
from rollcast.agents.learning.statistics import Statistics
from rollcast.agents.networks.observation import context_of
from rollcast.proto.codec import unprefixed

if TYPE_CHECKING:
    from rollcast.agents.common.on_policy import OnPolicy

_LIGHT_CHUNK_STEPS = 1 << 16
"""Steps without images that are evaluated at once."""


class PolicyLearner(Learner):
    """A base class that holds the trainer and the normalisers' statistics."""

    def __init__(self, agent: OnPolicy, rank: Rank) -> None:
        self.agent = agent
        self.rank = rank
        self.trainer = Trainer(agent, rank)
        self.statistics = Statistics(agent, rank)

    def weights(self) -> NamedArrays:
        tables = {name: table.copy() for name, table in self.statistics.tables.items()}
        return self.trainer.weights() | tables

    def state(self) -> NamedArrays:
        return self.trainer.state() | self.statistics.state()

    def restore(self, state: NamedArrays, steps: int) -> None:
        self.trainer.restore(state)
        self.statistics.restore(state)

    def unfinished(self) -> NamedArrays | None:
        return None if self.trainer.has_unsaved_state() else self.statistics.unfinished()

    def restore_unfinished(self, unfinished: NamedArrays) -> None:
        self.statistics.restore_unfinished(unfinished)

    def _store(self, rollout: Rollout, rollouts: Sequence[Rollout]) -> StoredRound:
        """Update the normalisers with a round, and upload it. `rollout` joins `rollouts`."""
        trainer = self.trainer
        self.statistics.add_observations(rollout, len(rollouts))
        load_statistics(trainer.preprocess, self.statistics.tables, trainer.device)
        reward = self.statistics.rewards(rollouts)
        return StoredRound(trainer, self.agent.description, rollout, reward)

    def _replace_rewards(self, stored: StoredRound) -> None:
        rows = stored.sequences(0, stored.envs, stored.unroll)
        reward = self.agent.rewards(self.trainer.nets, stored.batch(rows))
        check_shape(self.agent, "rewards", reward, rows.shape)
        stored.add(reward=stored.time_first(reward.float()))

    def _log_std(self) -> None:
        head = getattr(self.trainer.nets.get("policy"), "head", None)
        for log_std in getattr(head, "constants", ()):
            self.trainer.log("train/std", log_std.exp())

    def _common_metrics(self, steps: int, samples: int) -> dict[str, float]:
        return {
            "train/learning_rate": self.agent.config.scheduled("lr", steps),
            "train/n_updates": self.trainer.updates,
            "train/samples": samples,
        }


class RoundLearner(PolicyLearner):
    """Evaluates a round, asks the agent for its targets, and makes several passes over it."""

    def __init__(self, agent: OnPolicy, rank: Rank) -> None:
        super().__init__(agent, rank)
        if self.trainer.kernels:
            self.trainer.fused_loss = make_fused_loss(agent, rank, self.trainer.nets)

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        trainer = self.trainer
        device = trainer.device
        rollout = concatenate_rollouts(rollouts)
        updates_before = trainer.updates
        unroll, envs = rollout.reward.shape
        minibatches = list(minibatch_rows(self.agent.config, self.rank, unroll, envs, steps))
        sizes = [len(rows) for rows in minibatches]
        if len(sizes) == 1 and trainer.has_users_code:  # its one step would be traced every round
            device.graphs.disable()
        with trainer.round(steps):
            stored = self._store(rollout, rollouts)
            self._evaluate(stored, device.upload(np.flatnonzero(rollout.truncated)))
            self._replace_rewards(stored)
            self._add_targets(stored)
            trainer.metrics.add_pending()
            trainer.set_training_mode(True)
            for rows in device.upload(np.concatenate(minibatches)).split(sizes):
                kept = device.keep(("rows", len(rows)), rows)
                trainer.run(len(rows), partial(self._step, stored, kept))
                if trainer.has_halted():
                    break
            self._log_std()
            metrics = trainer.finish_round()
        return metrics | self._common_metrics(steps, sum(sizes[: trainer.updates - updates_before]))

    def _step(self, stored: StoredRound, rows: Tensor) -> None:
        self.trainer.minimize(stored.batch(rows), self.trainer.losses)

    def _evaluate(self, stored: StoredRound, truncated_rows: Tensor) -> None:
        """Add `log_prob` under the current weights and, with a value network, the values."""
        nets = self.trainer.nets
        fused = self.trainer.fused_loss
        envs = stored.envs
        length = stored.unroll + 1
        action = stored.fields["action"]
        padded = torch.cat([action, action[:envs]])  # no action was taken on the last observations
        chunk = max(1, (CHUNK_STEPS if self.agent.heavy else _LIGHT_CHUNK_STEPS) // length)
        columns: dict[str, list[Tensor]] = {"log_prob": [], "value": [], "state": []}
        for first in range(0, envs, chunk):
            rows = stored.sequences(first, min(first + chunk, envs), length)
            observation = stored.observation(rows, length)
            taken = self.trainer.device.take(padded, rows)
            if fused and (both := fused.evaluate(nets, observation, taken)):
                columns["log_prob"].append(both[0])
                columns["value"].append(both[1])
                continue
            log_prob = self.agent.act(nets, observation).log_prob(taken)
            check_shape(self.agent, "policy's log_prob", log_prob, rows.shape)
            columns["log_prob"].append(log_prob)
            if "value" in nets:
                columns["value"].append(self._values(observation, rows))
            if (context := context_of(observation)) and context.states is not None:
                columns["state"].append(context.states)
        found = {name: stored.time_first(torch.cat(x)) for name, x in columns.items() if x}
        stored.add(log_prob=found["log_prob"][:-envs])
        if "value" not in found:
            return
        next_value = found["value"][envs:]
        if len(truncated_rows):
            state = found["state"][truncated_rows] if "state" in found else None
            final = self._values(stored.next_observation(truncated_rows, state), truncated_rows)
            next_value = next_value.index_copy(0, truncated_rows, final)
        stored.add(value=found["value"][:-envs], next_value=next_value)

    def _values(self, observation: Any, rows: Tensor) -> Tensor:
        value = self.agent.values(self.trainer.nets, observation)
        check_shape(self.agent, "value network", value, rows.shape)
        return value

    def _add_targets(self, stored: StoredRound) -> None:
        rollout = stored.whole()
        targets = self.agent.targets(self.trainer.nets, rollout)
        for name, tensor in targets.items():
            shape = stored.unroll, stored.envs, *getattr(tensor, "shape", ())[2:]
            check_shape(self.agent, f"targets[{name!r}]", tensor, shape)
        if "target" in targets and "value" in rollout and targets["target"].ndim == 2:
            variance = targets["target"].var(correction=0)
            unexplained = (targets["target"] - rollout.value).var(correction=0) / variance
            explained = 1 - unexplained.where(variance > 0, np.nan)
            self.trainer.log("train/explained_variance", explained)
        stored.add(**{name: tensor.flatten(0, 1) for name, tensor in targets.items()})


class EpisodeLearner(PolicyLearner):
    """Keeps steps on the host until their returns are known, and then takes one step on them all.

    Their number differs from update to update, so nothing here runs as a graph.
    """

    def __init__(self, agent: OnPolicy, rank: Rank) -> None:
        super().__init__(agent, rank)
        self.trainer.device.graphs.disable()
        self._episodes = EpisodeBuffer(rank.collective)
        self._metrics: dict[str, float] = {}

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
        with trainer.round(steps):
            self._keep(rollouts)
            finished = self._episodes.take(rollouts, steps, self.agent.config)
            if finished:
                self._learn(finished)
            self._log_std()
            self._metrics |= trainer.finish_round()
        samples = len(finished["return"]) if finished else 0
        return self._metrics | self._common_metrics(steps, samples)

    def _keep(self, rollouts: Sequence[Rollout]) -> None:
        stored = self._store(concatenate_rollouts(rollouts), rollouts)
        self._replace_rewards(stored)
        self.trainer.metrics.add_pending()
        both = torch.stack([stored.fields["reward"], stored.fields["behavior_log_prob"]])
        by_group = self.trainer.device.download(both).reshape(2, stored.unroll, len(rollouts), -1)
        for number, rollout in enumerate(rollouts):
            reward, log_prob = by_group[:, :, number]
            action = merge_time_and_envs(rollout.recorded["sample"])
            kept = {"action": action, "behavior_log_prob": log_prob.flatten()}
            self._episodes.add(replace(rollout, reward=reward), kept, self.agent.config)

    def _learn(self, finished: NamedArrays) -> None:
        trainer = self.trainer
        upload = trainer.device.upload
        size = len(finished["return"])
        mean_size = float(self.rank.collective.gather(np.array([size])).mean())
        if not mean_size:
            return
        fields = {name: upload(finished[name]) for name in ("action", "behavior_log_prob")}
        fields["returns"] = upload(finished["return"].astype(np.float32))
        fields |= self.agent.targets(trainer.nets, Batch({}, **fields))
        trainer.metrics.add_pending()
        leaves = unprefixed("observation", finished).values()
        trainer.set_training_mode(True)
        for loss in trainer.losses:
            gradient = trainer.zero_gradient(loss)
            for first in range(0, size, CHUNK_STEPS):
                rows = slice(first, first + CHUNK_STEPS)
                observation = trainer.preprocess([upload(leaf[rows]) for leaf in leaves])
                chunk = {name: tensor[rows] for name, tensor in fields.items()}
                batch = Batch({}, observation=observation, **chunk)
                # Ranks have unequal numbers of steps. This makes their mean one over all steps.
                share = len(batch.returns) / mean_size
                gradient.add_(trainer.gradient(loss, batch), alpha=share)
                trainer.metrics.add_pending(share)
            trainer.apply(loss, gradient)
