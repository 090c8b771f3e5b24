"""REINFORCE's fused learner."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from rollcast.agents.common.interface import NamedArrays, Rank
from rollcast.agents.common.returns import importance_weight
from rollcast.agents.common.rollout import Rollout, concatenate_rollouts, merge_time_and_envs
from rollcast.agents.fused.stochastic import StochasticLearner
from rollcast.agents.learning.monte_carlo import CHUNK_STEPS, EpisodeBuffer
from rollcast.agents.networks.features import masked
from rollcast.proto.codec import unprefixed

if TYPE_CHECKING:
    from rollcast.agents.reinforce import Reinforce


def reinforce_loss(
    log_prob: np.ndarray, *, behavior_log_prob: np.ndarray, advantage: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the summed loss and its gradient. An episode may have begun under an older policy."""
    d_log_prob = -importance_weight(log_prob - behavior_log_prob) * advantage
    return float(d_log_prob @ log_prob), d_log_prob


class ReinforceLearner(StochasticLearner):
    agent: Reinforce

    def __init__(self, agent: Reinforce, rank: Rank) -> None:
        super().__init__(agent, rank)
        self._episodes = EpisodeBuffer(rank.collective)
        self._metrics: dict[str, float] = {}

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        config = self.agent.config
        self.statistics.add_observations(concatenate_rollouts(rollouts), len(rollouts))
        for rollout in rollouts:
            sample = merge_time_and_envs(rollout.recorded["sample"])
            params = merge_time_and_envs(rollout.recorded["params"])
            log_prob = self.distribution.evaluate(params, sample).log_prob
            self._episodes.add(rollout, {"sample": sample, "behavior_log_prob": log_prob}, config)
        samples = 0
        if batch := self._episodes.take(rollouts, steps, config):
            self._metrics = self._gradient_step(batch, steps)
            samples = len(batch["return"])
        return self._metrics | self.common_metrics(steps, samples)

    def restore(self, state: NamedArrays, steps: int) -> None:
        super().restore(state, steps)
        self._episodes.updated_at = steps

    def unfinished(self) -> NamedArrays | None:
        return self.statistics.unfinished() | self._episodes.unfinished()

    def restore_unfinished(self, unfinished: NamedArrays) -> None:
        super().restore_unfinished(unfinished)
        self._episodes.restore_unfinished(unfinished)

    def _gradient_step(self, batch: NamedArrays, steps: int) -> dict[str, float]:
        collective = self.rank.collective
        returns = batch["return"]
        sums = np.array([len(returns), returns.sum(), returns @ returns])
        count, total, squares = collective.gather(sums).sum(axis=0).tolist()
        if not count:
            return {}
        std = max(0.0, squares / count - (total / count) ** 2) ** 0.5
        advantage = (returns - total / count) / (std + 1e-8)

        # Ranks have unequal numbers of steps. This scale makes the mean over ranks one over steps.
        scale = collective.size / count
        gradient = np.zeros_like(self.parameters)
        entropy_coef = self.agent.config.scheduled("entropy_coef", steps)
        loss = 0.0
        entropy = 0.0
        for first in range(0, len(returns), CHUNK_STEPS):
            rows = slice(first, first + CHUNK_STEPS)
            observation = tuple(leaf[rows] for leaf in unprefixed("observation", batch).values())
            (params,), tape = self.model.forward(self.statistics.inputs(observation))
            params = masked(params, self.agent.features.mask(observation))
            policy = self.distribution.evaluate(params, batch["sample"][rows])
            part, d_log_prob = reinforce_loss(
                policy.log_prob,
                behavior_log_prob=batch["behavior_log_prob"][rows],
                advantage=advantage[rows],
            )
            d_params = policy.backward(d_log_prob, -entropy_coef)
            gradient += self.model.backward(tape, [scale * d_params])[0]
            loss += part
            entropy += float(policy.entropy.sum())
        self.optimizer.step(gradient, self.agent.config.scheduled("lr", steps))
        return {"train/policy_gradient_loss": scale * loss, "train/entropy_loss": -scale * entropy}
