"""Advantage actor-critic: the synchronous form of A3C (Mnih et al., 2016)."""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from rollcast.agents.bases.on_policy import OnPolicy
from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.returns import gae, importance_weight
from rollcast.agents.common.settings import Fixed, OnPolicyConfig, OptimizerKind
from rollcast.runtime.config import Fraction


class A2CConfig(OnPolicyConfig):
    unroll: Fixed[PositiveInt] = 5
    lr: PositiveFloat = 7e-4
    optimizer: Fixed[OptimizerKind] = "rmsprop"
    gae_lambda: Fraction = 1.0
    """GAE's lambda. 1 gives the paper's n-step returns."""


def actor_critic_loss(agent: OnPolicy, nets: Networks, batch: Batch) -> Tensor:
    """Return the policy-gradient loss, with the value's error and an entropy bonus."""
    policy = nets["policy"](batch.observation)
    value = nets["value"](batch.observation)
    policy_loss = -(policy.log_prob(batch.action) * batch.advantage).mean()
    value_loss = torch.nn.functional.mse_loss(value, batch.target)
    entropy_loss = -policy.entropy().mean()

    agent.log("train/policy_gradient_loss", policy_loss)
    agent.log("train/value_loss", value_loss)
    agent.log("train/entropy_loss", entropy_loss)
    entropy_coef = agent.scheduled("entropy_coef")
    return policy_loss + agent.config.value_coef * value_loss + entropy_coef * entropy_loss


class A2C(OnPolicy[A2CConfig]):
    Config = A2CConfig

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
        # The weight is 1 unless acting runs ahead of learning.
        weight = importance_weight(rollout.log_prob - rollout.behavior_log_prob)
        return {"advantage": weight * advantage, "target": rollout.value + advantage}

    def loss(self, nets: Networks, batch: Batch) -> Tensor:
        return actor_critic_loss(self, nets, batch)
