"""TD3 (Fujimoto et al., 2018): DDPG with twin critics, smoothed targets and a delayed actor."""

from typing import Any

import torch
from gymnasium import Space
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from rollcast.agents.bases.off_policy import OffPolicy, is_bounded_box
from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.settings import ContinuousConfig


class TD3Config(ContinuousConfig):
    policy_delay: PositiveInt = 2
    target_noise: NonNegativeFloat = 0.2
    target_noise_clip: NonNegativeFloat = 0.5


class TD3(OffPolicy[TD3Config]):
    Config = TD3Config
    acts_with = ("actor",)
    target_networks = ("actor", "critic")

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        return is_bounded_box(action_space)

    def networks(self) -> Networks:
        return {"actor": self.make_actor(), "critic": self.make_critics(2)}

    def act(self, nets: Networks, observation: Any) -> Tensor:
        return nets["actor"](observation).tanh()

    def values(self, nets: Networks, observation: Any) -> Tensor:
        return nets["critic"](observation, self.act(nets, observation)).amin(0)

    def critic_loss(self, nets: Networks, batch: Batch) -> Tensor:
        config = self.config
        with torch.no_grad():
            next_action = nets["target_actor"](batch.next_observation).tanh()
            noise = config.target_noise * torch.randn_like(next_action)
            noise = noise.clamp(-config.target_noise_clip, config.target_noise_clip)
            next_action = (next_action + noise).clamp(-1, 1)
            next_value = nets["target_critic"](batch.next_observation, next_action).amin(0)
            target = batch.reward + batch.discount * next_value
        errors = nets["critic"](batch.observation, batch.action) - target
        self.set_priorities(errors[0])
        return (batch.weight * errors.square()).mean(1).sum()

    def actor_loss(self, nets: Networks, batch: Batch) -> Tensor:
        action = self.act(nets, batch.observation)
        return -nets["critic"](batch.observation, action)[0].mean()

    def is_due(self, network: str, update: int) -> bool:
        return network != "actor" or update % self.config.policy_delay == 0

    def target_rate(self, update: int) -> float:
        return self.config.tau if self.is_due("actor", update) else 0.0
