"""The learner of `OnPolicy` agents that learn from each round."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.agents.acting.step import next_state, state_size
from rollcast.agents.common.batch import check_shape
from rollcast.agents.common.interface import Rank
from rollcast.agents.common.rollout import Rollout, concatenate_rollouts
from rollcast.agents.data.minibatches import minibatch_rows, sequence_rows
from rollcast.agents.training.learner import TorchLearner
from rollcast.agents.training.steps import Step, Tensors
from rollcast.agents.training.stored_round import StoredRound

_CHUNK_STEPS = 1 << 16
_IMAGE_CHUNK_STEPS = 320
"""The most steps that are evaluated at once, without images and with them."""
_FINALS_AT_ONCE = 16


class StoringLearner(TorchLearner):
    """Keeps each round on the device, and learns with the `policy` network in evaluation mode.

    With dropout or a batch's own statistics, it would be another policy than the one that was
    sampled, and the ratio of the two would not start at 1.
    """

    _stored: StoredRound | None = None

    def __init__(self, agent: Any, rank: Rank) -> None:
        super().__init__(agent, rank)
        trainer = self.trainer
        trainer.as_they_act = [net for name, net in trainer.nets.items() if name == "policy"]
        self._has_statistics = any(map(trainer.modes.has_statistics, trainer.as_they_act))

    def follow_statistics(self, minibatches: list[np.ndarray]) -> None:
        """Update the policy's running statistics, such as a batch norm's, before it learns."""
        if self._has_statistics:
            self.run_on_rows(self._in_training_mode, minibatches, is_update=False)

    def run_on_rows(
        self, work: Callable[[Tensors], None], minibatches: list[np.ndarray], is_update: bool
    ) -> None:
        stored = self._stored
        assert stored
        share = (self.agent.config.minibatch or 0) // self.rank.collective.size
        for size, alike in groupby(minibatches, len):
            rows = self.trainer.device.upload(np.stack(list(alike)))
            is_usual = stored.unroll == stored.most_steps or size == share
            step = Step((size, is_update), work, is_update, is_usual)
            self.trainer.run([step] * len(rows), {"rows": rows})

    def _in_training_mode(self, given: Tensors) -> None:
        trainer = self.trainer
        assert self._stored
        observation = self._stored.batch(given["rows"]).observation
        with trainer.modes.training(trainer.as_they_act), torch.enable_grad():
            self.agent.act(trainer.nets, observation)

    def store(self, rollouts: Sequence[Rollout]) -> tuple[Rollout, StoredRound]:
        """Update the normalisers with a round, and upload it. Also return it as one rollout."""
        rollout = concatenate_rollouts(rollouts)
        unroll, envs = rollout.reward.shape
        if not self._stored or self._stored.envs != envs or self._stored.most_steps < unroll:
            most = max(unroll, self.agent.config.unroll)
            self._stored = StoredRound(self.trainer, self.agent, most, envs)
            self.trainer.runner.clear()
        self.statistics.add_observations(rollout, len(rollouts))
        self._stored.load(rollout, self.statistics.rewards(rollouts))
        return rollout, self._stored


class RoundLearner(StoringLearner):
    """Evaluates a round, asks the agent for its targets, and makes several passes over it."""

    _stored: StoredRound

    def __init__(self, agent: Any, rank: Rank) -> None:
        super().__init__(agent, rank)
        self._evaluated: dict[tuple[int, int], Tensors] = {}
        """The rows of each chunk of environments and their results, by the round's shape."""

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        trainer = self.trainer
        config = self.agent.config
        updates_before = trainer.updates
        rollout, stored = self.store(rollouts)
        minibatches = list(minibatch_rows(config, self.rank, stored.unroll, stored.envs, steps))
        is_full = stored.unroll == stored.most_steps  # a team's round is often short
        with trainer.round(steps, self.statistics.tables):
            self.follow_statistics(minibatches)
            self._prepare(rollout, is_full)
            self.run_on_rows(self._minibatch, minibatches, is_update=True)
            self.log_std()
            metrics = trainer.finish_round()
        samples = sum(map(len, minibatches[: trainer.updates - updates_before]))
        return self.common_metrics(steps, samples) | metrics

    def observe(self, rollouts: Sequence[Rollout], steps: int) -> None:
        """Do nothing, since no round depends on the one before."""

    def _prepare(self, rollout: Rollout, is_usual: bool) -> None:
        """Add the values and the log-probabilities under the current weights, and the targets."""
        trainer = self.trainer
        stored = self._stored
        upload = trainer.device.upload
        chunks = self._chunks()
        evaluate = Step("evaluate", self._evaluate, False, is_usual)
        trainer.run(
            [evaluate if is_usual else evaluate._replace(key=None)] * len(chunks["rows"]), chunks
        )
        truncated = np.flatnonzero(rollout.truncated)
        if "value" in trainer.nets and len(truncated):
            final_values = stored.keep("final values", chunks["value"][0, :0])
            count = math.ceil(len(truncated) / _FINALS_AT_ONCE)
            rows = upload(np.resize(truncated, (count, _FINALS_AT_ONCE)))
            given = {"rows": rows, "value": final_values.new_empty(rows.shape)}
            if "state" in chunks:
                given["state"] = self._by_step("state")[rows]
            finals = Step("finals", self._evaluate_finals, False, is_shared=False)
            trainer.run([finals] * count, given)
            final_values[upload(truncated)] = given["value"].flatten()[: len(truncated)]
        trainer.run([Step("targets" if is_usual else None, self._add_targets, False, is_usual)], {})

    def _chunks(self) -> Tensors:
        stored = self._stored
        shape = stored.unroll, stored.envs
        if shape not in self._evaluated:
            length = stored.unroll + 1
            steps = _IMAGE_CHUNK_STEPS if self.agent.heavy else _CHUNK_STEPS
            if self.trainer.device.is_host:  # a recording holds every layer's outputs at once
                steps = min(steps, 2 * (self.agent.config.minibatch or steps))
            most = max(1, steps // length)
            count = math.ceil(stored.envs / most)
            envs = np.resize(np.arange(stored.envs), (count, math.ceil(stored.envs / count)))
            rows = np.stack([sequence_rows(chosen, length, stored.envs) for chosen in envs])
            chunks = {"rows": self.trainer.device.upload(rows)}
            chunks |= {
                name: torch.zeros_like(chunks["rows"]).float() for name in ("log_prob", "value")
            }
            if size := state_size(self.agent):
                chunks["state"] = chunks["value"].new_zeros(*rows.shape, size)
            self._evaluated[shape] = chunks
        return self._evaluated[shape]

    def _by_step(self, name: str) -> Tensor:
        """Return one of the evaluation's results as [(T + 1) * B, ...], time first."""
        stored = self._stored
        return stored.time_first(
            self._chunks()[name].flatten(0, 1)[: (stored.unroll + 1) * stored.envs]
        )

    def _evaluate(self, given: Tensors) -> None:
        stored = self._stored
        rows = given["rows"]
        observation = stored.observation(rows, stored.unroll + 1)
        # No action was taken on the last observations, so those borrow the ones before.
        acted = rows.where(rows < stored.unroll * stored.envs, rows - stored.envs)
        policy = self.agent.act(self.trainer.nets, observation)
        log_prob = policy.log_prob(stored.fields["action"][acted])
        check_shape(self.agent, "policy's log_prob", log_prob, rows.shape)
        given["log_prob"].copy_(log_prob)
        if "value" in self.trainer.nets:
            self._write_values(observation, given)
        if (state := next_state(observation)) is not None:
            given["state"].copy_(state)

    def _evaluate_finals(self, given: Tensors) -> None:
        self._write_values(self._stored.next_observation(given["rows"], given.get("state")), given)

    def _write_values(self, observation: Any, given: Tensors) -> None:
        value = self.agent.values(self.trainer.nets, observation)
        check_shape(self.agent, "value network", value, given["rows"].shape)
        given["value"].copy_(value)

    def _add_targets(self, _: Tensors) -> None:
        stored = self._stored
        envs = stored.envs
        stored.add(log_prob=self._by_step("log_prob")[:-envs])
        if "value" in self.trainer.nets:
            value = self._by_step("value")
            finals = stored.keep("final values", value[:0])[: len(value) - envs]
            next_value = finals.where(stored.fields["truncated"][: len(finals)], value[envs:])
            stored.add(value=value[:-envs], next_value=next_value)
        stored.replace_rewards()
        rollout = stored.whole()
        targets = self.agent.targets(self.trainer.nets, rollout)
        for name, tensor in targets.items():
            shape = stored.unroll, envs, *getattr(tensor, "shape", ())[2:]
            check_shape(self.agent, f"targets[{name!r}]", tensor, shape)
        if "target" in targets and "value" in rollout and targets["target"].ndim == 2:
            variance = targets["target"].var(correction=0)
            unexplained = (targets["target"] - rollout.value).var(correction=0) / variance
            self.trainer.log(
                "train/explained_variance", 1 - unexplained.where(variance > 0, np.nan)
            )
        # A target may be a view of a field that another replaces.
        stored.add(**{name: x.flatten(0, 1).clone() for name, x in targets.items()})
        self.trainer.metrics.add_pending()

    def _minibatch(self, given: Tensors) -> None:
        self.trainer.minimize(self._stored.batch(given["rows"]), self.trainer.losses)
