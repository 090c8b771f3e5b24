"""IMPALA (Espeholt et al., 2018): actors run asynchronously, and V-trace corrects for their lag."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from rollcast.agents.a2c import a2c_loss
from rollcast.agents.actor_critic import ActorCritic, ActorCriticConfig, ActorCriticLearner
from rollcast.agents.common.interface import Learner, Rank
from rollcast.agents.common.returns import discounted_sums
from rollcast.agents.common.rollout import Rollout


class ImpalaConfig(ActorCriticConfig):
    unroll: PositiveInt = 20
    lr: PositiveFloat = 6e-4
    entropy_coef: NonNegativeFloat = 0.01
    max_rho: PositiveFloat = 1.0
    max_c: PositiveFloat = 1.0
    max_lag: NonNegativeInt = 4

    @property
    def lag_bound(self) -> int:
        return self.max_lag


def vtrace(
    *,
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    log_ratio: np.ndarray,
    gamma: float,
    max_rho: float,
    max_c: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the value targets and the policy's advantages. Arrays are [T, B], as for `gae`."""
    rho = np.exp(np.minimum(log_ratio, np.log(max_rho, dtype="f4")))
    c = np.exp(np.minimum(log_ratio, np.log(max_c, dtype="f4")))
    discount = gamma * (~(terminated | truncated)).astype(value.dtype)
    td_error = reward + np.where(terminated, 0, gamma * next_value) - value
    correction = discounted_sums(rho * td_error, discount * c)
    next_correction = np.concatenate([correction[1:], np.zeros_like(correction[:1])])
    return value + correction, rho * (td_error + discount * next_correction)


class Impala(ActorCritic[ImpalaConfig]):
    Config = ImpalaConfig

    def learner(self, rank: Rank) -> Learner:
        return _Learner(self, rank)


class _Learner(ActorCriticLearner):
    agent: Impala

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        config = self.agent.config
        evaluated = self.evaluate_round(rollouts)
        target, advantage = vtrace(
            **evaluated.transitions,
            log_ratio=evaluated.log_ratio,
            gamma=config.gamma,
            max_rho=config.max_rho,
            max_c=config.max_c,
        )
        loss = partial(a2c_loss, config=config)
        return self.fit(evaluated, steps, loss, advantage=advantage, target=target)
