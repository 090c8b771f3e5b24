"""Proximal policy optimisation (Schulman et al., 2017).

When acting runs ahead of learning, the policy that acted is older than the one that an update
starts from. The ratio is then clipped around the latter, and an importance weight makes up the
difference (Hilton et al., 2022). With no lag that weight is 1, unless observations are
normalised: a round updates the normaliser before the policy learns from it.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from rollcast.agents.actor_critic import (
    ActorCritic,
    ActorCriticConfig,
    ActorCriticLearner,
    Loss,
    with_value_and_entropy,
)
from rollcast.agents.common.interface import Learner, Rank
from rollcast.agents.common.neural import Schedule
from rollcast.agents.common.returns import gae, importance_weight
from rollcast.agents.common.rollout import Rollout
from rollcast.runtime.config import Fraction


class PPOConfig(ActorCriticConfig):
    unroll: PositiveInt = 128
    minibatch: PositiveInt | None = 256
    epochs: PositiveInt = 10
    gae_lambda: Fraction = 0.95
    clip: PositiveFloat = 0.2
    clip_schedule: Schedule = "constant"
    target_kl: PositiveFloat | None = None
    """A round's updates stop once the KL divergence passes 1.5 times this."""


def ppo_loss(
    log_prob: np.ndarray,
    entropy: np.ndarray,
    value: np.ndarray,
    *,
    old_log_prob: np.ndarray,
    advantage: np.ndarray,
    target: np.ndarray,
    clip: float,
    config: ActorCriticConfig,
) -> Loss:
    """Return the loss of the clipped surrogate objective. Arrays are [N]."""
    n = len(log_prob)
    log_ratio = log_prob - old_log_prob
    ratio = np.exp(log_ratio)
    clipped = np.minimum(np.maximum(ratio, 1 - clip), 1 + clip)
    gain = ratio * advantage
    clipped_gain = clipped * advantage

    policy_loss = -float(np.minimum(gain, clipped_gain).sum()) / n
    d_log_prob = gain * (gain <= clipped_gain) * (-1 / n)
    loss = with_value_and_entropy(policy_loss, d_log_prob, entropy, value - target, config)
    loss.metrics["train/approx_kl"] = float((ratio - 1 - log_ratio).sum()) / n
    loss.metrics["train/clip_fraction"] = int(np.count_nonzero(clipped != ratio)) / n
    return loss


class PPO(ActorCritic[PPOConfig]):
    Config = PPOConfig

    def learner(self, rank: Rank) -> Learner:
        return _Learner(self, rank)


class _Learner(ActorCriticLearner):
    agent: PPO

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        config = self.agent.config
        evaluated = self.evaluate_round(rollouts)
        clip = config.scheduled(config.clip, config.clip_schedule, steps)
        advantage = gae(**evaluated.transitions, gamma=config.gamma, lam=config.gae_lambda)
        metrics = self.fit(
            evaluated,
            steps,
            partial(ppo_loss, clip=clip, config=config),
            max_kl=1.5 * (config.target_kl or math.inf),
            old_log_prob=evaluated.log_prob,
            advantage=importance_weight(evaluated.log_ratio)
            * self.normalize_advantage(advantage, evaluated.groups),
            target=evaluated.value + advantage,
        )
        return metrics | {"train/clip_range": clip}
