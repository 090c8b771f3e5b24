"""Proximal policy optimisation (Schulman et al., 2017).

When acting runs ahead of learning, the policy that acted is older than the one that an update
starts from. The ratio is then clipped around the latter, and an importance weight makes up the
difference (Hilton et al., 2022). With no lag that weight is 1, unless observations are
normalised: a round updates the normaliser before the policy learns from it.
"""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from rollcast.agents.bases.on_policy import OnPolicy
from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.returns import gae, importance_weight
from rollcast.agents.common.schedules import Schedule
from rollcast.agents.common.settings import Fixed, OnPolicyConfig
from rollcast.runtime.config import Fraction


class PPOConfig(OnPolicyConfig):
    unroll: Fixed[PositiveInt] = 128
    minibatch: Fixed[PositiveInt | None] = 256
    epochs: PositiveInt = 10
    gae_lambda: Fraction = 0.95
    clip: PositiveFloat = 0.2
    clip_schedule: Schedule = "constant"
    target_kl: PositiveFloat | None = None
    """The KL divergence that an `adaptive` rate aims for. Otherwise, 1.5 times it ends a round."""


class PPO(OnPolicy[PPOConfig]):
    Config = PPOConfig

    def targets(self, nets: Networks, rollout: Batch) -> dict[str, Tensor]:
        advantage = gae(
            reward=rollout.reward,
            value=rollout.value,
            next_value=rollout.next_value,
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            gamma=self.config.gamma,
            lam=self.config.gae_lambda,
        )
        weight = importance_weight(rollout.log_prob - rollout.behavior_log_prob)
        self.log("train/clip_range", self.scheduled("clip"))
        return {
            "advantage": weight * self.standardize(advantage),
            "target": rollout.value + advantage,
        }

    def loss(self, nets: Networks, batch: Batch) -> Tensor:
        config = self.config
        policy = nets["policy"](batch.observation)
        value = nets["value"](batch.observation)

        clip = self.scheduled("clip")
        log_ratio = policy.log_prob(batch.action) - batch.log_prob
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - clip, 1 + clip)
        policy_loss = -torch.minimum(ratio * batch.advantage, clipped * batch.advantage).mean()
        value_loss = torch.nn.functional.mse_loss(value, batch.target)
        entropy_loss = -policy.entropy().mean()

        with torch.no_grad():
            kl = (ratio - 1 - log_ratio).mean()
            self.log("train/approx_kl", kl)
            self.log("train/clip_fraction", (clipped != ratio).float().mean())
        if config.lr_schedule == "adaptive":
            self.adapt_rate(self.mean_over_ranks(kl))
        elif config.target_kl:
            self.stop_if(self.mean_over_ranks(kl) > 1.5 * config.target_kl)
        self.log("train/policy_gradient_loss", policy_loss)
        self.log("train/value_loss", value_loss)
        self.log("train/entropy_loss", entropy_loss)
        entropy_coef = self.scheduled("entropy_coef")
        return policy_loss + config.value_coef * value_loss + entropy_coef * entropy_loss
