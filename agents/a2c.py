"""Advantage actor-critic: the synchronous form of A3C (Mnih et al., 2016)."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from rollcast.accel.backend import OptimizerKind
from rollcast.agents.actor_critic import (
    ActorCritic,
    ActorCriticConfig,
    ActorCriticLearner,
    Loss,
    with_value_and_entropy,
)
from rollcast.agents.common.interface import Learner, Rank
from rollcast.agents.common.returns import gae, importance_weight
from rollcast.agents.common.rollout import Rollout
from rollcast.runtime.config import Fraction


class A2CConfig(ActorCriticConfig):
    unroll: PositiveInt = 5
    lr: PositiveFloat = 7e-4
    optimizer: OptimizerKind = "rmsprop"
    gae_lambda: Fraction = 1.0
    """1 gives the paper's n-step returns."""


def a2c_loss(
    log_prob: np.ndarray,
    entropy: np.ndarray,
    value: np.ndarray,
    *,
    advantage: np.ndarray,
    target: np.ndarray,
    config: ActorCriticConfig,
) -> Loss:
    """Return the policy-gradient loss, with a learned baseline. Arrays are [N]."""
    d_log_prob = -advantage / len(advantage)
    policy_loss = float(d_log_prob @ log_prob)
    return with_value_and_entropy(policy_loss, d_log_prob, entropy, value - target, config)


class A2C(ActorCritic[A2CConfig]):
    Config = A2CConfig

    def learner(self, rank: Rank) -> Learner:
        return _Learner(self, rank)


class _Learner(ActorCriticLearner):
    agent: A2C

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        config = self.agent.config
        evaluated = self.evaluate_round(rollouts)
        advantage = gae(**evaluated.transitions, gamma=config.gamma, lam=config.gae_lambda)
        return self.fit(
            evaluated,
            steps,
            partial(a2c_loss, config=config),
            advantage=importance_weight(evaluated.log_ratio) * advantage,
            target=evaluated.value + advantage,
        )
