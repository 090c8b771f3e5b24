"""REINFORCE (Williams, 1992): the policy gradient from whole returns, with their mean as baseline.

With no critic there is nothing to bootstrap from, so a truncation ends a return too.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from rollcast.agents.common.interface import Learner, NamedArrays, Rank
from rollcast.agents.common.returns import importance_weight
from rollcast.agents.common.rollout import Rollout, concatenate_rollouts, merge_time_and_envs
from rollcast.agents.fused.distributions import masked
from rollcast.agents.learning.monte_carlo import ReturnAccumulator
from rollcast.agents.stochastic import StochasticAgent, StochasticConfig, StochasticLearner
from rollcast.proto.codec import numbered, unprefixed

_CHUNK_STEPS = 2048
"""Steps that go through the network at once, however many an update has."""
_MAX_STEPS_BETWEEN_UPDATES = 250_000
"""An update comes after this many steps over all ranks, even if no episode has ended."""


class ReinforceConfig(StochasticConfig):
    unroll: PositiveInt = 64
    minibatch: None = None
    lr: PositiveFloat = 1e-3
    episodes_per_update: PositiveInt = 10
    reward_ends_return: bool = False
    """Whether a return stops at each reward that is not 0, as suits a game played in points."""


def reinforce_loss(
    log_prob: np.ndarray, *, behavior_log_prob: np.ndarray, advantage: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the summed loss and its gradient. An episode may have begun under an older policy."""
    d_log_prob = -importance_weight(log_prob - behavior_log_prob) * advantage
    return float(d_log_prob @ log_prob), d_log_prob


class Reinforce(StochasticAgent[ReinforceConfig]):
    Config = ReinforceConfig

    def learner(self, rank: Rank) -> Learner:
        return _Learner(self, rank)


class _Learner(StochasticLearner):
    agent: Reinforce

    def __init__(self, agent: Reinforce, rank: Rank) -> None:
        super().__init__(agent, rank)
        accumulator = partial(
            ReturnAccumulator, agent.config.gamma, agent.config.reward_ends_return
        )
        self._accumulators: defaultdict[int, ReturnAccumulator] = defaultdict(accumulator)
        self._episodes = 0
        self._updated_at = 0
        self._metrics: dict[str, float] = {}

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        joined = concatenate_rollouts(rollouts)
        gather = self.rank.collective.gather
        self.update_normalizers(joined.observations(), joined.reward.shape, len(rollouts))
        for rollout in rollouts:
            sample = merge_time_and_envs(rollout.recorded["sample"])
            params = merge_time_and_envs(rollout.recorded["params"])
            log_prob = self.agent.distribution.evaluate(params, sample).log_prob
            leaves = numbered(
                "observation", [leaf[: len(sample)] for leaf in rollout.observations()]
            )
            kept = {"sample": sample, "behavior_log_prob": log_prob, **leaves}
            self._accumulators[rollout.group].add(rollout, kept)

        self._episodes += int(gather(np.array([np.count_nonzero(joined.ended)])).sum())
        samples = 0
        overdue = steps - self._updated_at >= _MAX_STEPS_BETWEEN_UPDATES
        if overdue or self._episodes >= self.agent.config.episodes_per_update:
            parts = [accumulator.take_finished() for accumulator in self._accumulators.values()]
            batch = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            self._episodes = 0
            self._updated_at = steps
            self._metrics = self._gradient_step(batch, steps)
            samples = len(batch["return"])
        return self._metrics | self.common_metrics(steps, samples)

    def restore(self, state: NamedArrays, steps: int) -> None:
        super().restore(state, steps)
        self._updated_at = steps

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
        loss = 0.0
        entropy = 0.0
        for first in range(0, len(returns), _CHUNK_STEPS):
            rows = slice(first, first + _CHUNK_STEPS)
            observation = tuple(leaf[rows] for leaf in unprefixed("observation", batch).values())
            (params,), tape = self.model.forward(self.inputs(observation))
            params = masked(params, self.agent.features.mask(observation))
            policy = self.agent.distribution.evaluate(params, batch["sample"][rows])
            part, d_log_prob = reinforce_loss(
                policy.log_prob,
                behavior_log_prob=batch["behavior_log_prob"][rows],
                advantage=advantage[rows],
            )
            d_params = policy.backward(d_log_prob, -self.agent.config.entropy_coef)
            gradient += self.model.backward(tape, [scale * d_params])[0]
            loss += part
            entropy += float(policy.entropy.sum())
        self.optimizer.step(gradient, self.learning_rate(steps))
        return {"train/policy_gradient_loss": scale * loss, "train/entropy_loss": -scale * entropy}
