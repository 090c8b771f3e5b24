"""REINFORCE (Williams, 1992): the policy gradient from whole returns, with their mean as baseline.

With no critic there is nothing to bootstrap from, so a truncation ends a return too.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from rollcast.agents.distributions import masked
from rollcast.agents.interface import Learner, NamedArrays, Rank
from rollcast.agents.monte_carlo import ReturnKeeper
from rollcast.agents.returns import importance_weight
from rollcast.agents.rollout import Rollout, flat, side_by_side
from rollcast.agents.stochastic import StochasticAgent, StochasticConfig, StochasticLearner
from rollcast.proto.codec import numbered, under

_CHUNK = 2048
"""Steps that go through the network at once, however many an update has."""
_MOST_STEPS_HELD = 250_000
"""Over all ranks. An update comes after this many, even if episodes have not ended."""


class ReinforceConfig(StochasticConfig):
    unroll: PositiveInt = 64
    minibatch: None = None
    lr: PositiveFloat = 1e-3
    episodes_per_update: PositiveInt = 10
    reward_ends_return: bool = False
    """Whether a return stops at each reward that is not 0, as suits a game played in points."""


def reinforce_loss(
    log_prob: np.ndarray, *, acted_log_prob: np.ndarray, advantage: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the summed loss and its gradient. An episode may have begun under an older policy."""
    d_log_prob = -importance_weight(log_prob - acted_log_prob) * advantage
    return float(d_log_prob @ log_prob), d_log_prob


class Reinforce(StochasticAgent[ReinforceConfig]):
    Config = ReinforceConfig

    def learner(self, rank: Rank) -> Learner:
        return _Learner(self, rank)


class _Learner(StochasticLearner):
    agent: Reinforce

    def __init__(self, agent: Reinforce, rank: Rank) -> None:
        super().__init__(agent, rank)
        keeper = partial(ReturnKeeper, agent.config.gamma, agent.config.reward_ends_return)
        self._keepers: defaultdict[int, ReturnKeeper] = defaultdict(keeper)
        self._episodes = self._updated_at = 0
        self._metrics: dict[str, float] = {}

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        whole = side_by_side(rollouts)
        gather = self.rank.collective.gather
        self.follow(whole.observations(), whole.reward.shape, len(rollouts))
        for rollout in rollouts:
            sample = flat(rollout.recorded["sample"])
            params = flat(rollout.recorded["params"])
            acted = self.agent.distribution.score(params, sample).log_prob
            seen = numbered("observation", [leaf[: len(sample)] for leaf in rollout.observations()])
            self._keepers[rollout.group].add(rollout, {"sample": sample, "acted": acted, **seen})

        self._episodes += int(gather(np.array([np.count_nonzero(whole.ended)])).sum())
        samples = 0
        overdue = steps - self._updated_at >= _MOST_STEPS_HELD
        if overdue or self._episodes >= self.agent.config.episodes_per_update:
            parts = [keeper.take_finished() for keeper in self._keepers.values()]
            batch = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            self._episodes = 0
            self._updated_at = steps
            self._metrics = self._descend(batch, steps)
            samples = len(batch["return"])
        return self._metrics | self.common_metrics(steps, samples)

    def restore(self, state: NamedArrays, steps: int) -> None:
        super().restore(state, steps)
        self._updated_at = steps

    def _descend(self, batch: NamedArrays, steps: int) -> dict[str, float]:
        collective = self.rank.collective
        returns = batch["return"]
        sums = np.array([len(returns), returns.sum(), returns @ returns])
        count, total, squares = collective.gather(sums).sum(axis=0).tolist()
        if not count:
            return {}
        spread = max(0.0, squares / count - (total / count) ** 2) ** 0.5
        advantage = (returns - total / count) / (spread + 1e-8)

        # Ranks have unequal shares, so each sums, and the mean over ranks becomes one over steps.
        scale = collective.size / count
        gradient = np.zeros_like(self.parameters)
        loss = 0.0
        entropy = 0.0
        for rows in (slice(first, first + _CHUNK) for first in range(0, len(returns), _CHUNK)):
            observation = tuple(leaf[rows] for leaf in under("observation", batch).values())
            (params,), tape = self.model.forward(self.inputs(observation))
            params = masked(params, self.agent.features.mask(observation))
            scores = self.agent.distribution.score(params, batch["sample"][rows])
            part, d_log_prob = reinforce_loss(
                scores.log_prob, acted_log_prob=batch["acted"][rows], advantage=advantage[rows]
            )
            d_params = scores.backward(d_log_prob, -self.agent.config.entropy_coef)
            gradient += self.model.backward(tape, [scale * d_params])[0]
            loss = loss + part
            entropy = entropy + float(scores.entropy.sum())
        self.descent.step(gradient, self.learning_rate(steps))
        return {"train/policy_gradient_loss": scale * loss, "train/entropy_loss": -scale * entropy}
