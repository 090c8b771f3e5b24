"""Deep deterministic policy gradients (Lillicrap et al., 2016)."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from rollcast.agents.bases.off_policy import OffPolicy, is_bounded_box
from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.settings import ContinuousConfig


class DDPG(OffPolicy[ContinuousConfig]):
    Config = ContinuousConfig
    acts_with = ("actor",)
    target_networks = ("actor", "critic")

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        return is_bounded_box(action_space)

    def networks(self) -> Networks:
        return {"actor": self.make_actor(), "critic": self.make_critics(1)}

    def act(self, nets: Networks, observation: Any) -> Tensor:
        return nets["actor"](observation).tanh()

    def values(self, nets: Networks, observation: Any) -> Tensor:
        return nets["critic"](observation, self.act(nets, observation))[0]

    def critic_loss(self, nets: Networks, batch: Batch) -> Tensor:
        with torch.no_grad():
            next_action = nets["target_actor"](batch.next_observation).tanh()
            next_value = nets["target_critic"](batch.next_observation, next_action)[0]
            target = batch.reward + batch.discount * next_value
        error = nets["critic"](batch.observation, batch.action)[0] - target
        self.set_priorities(error)
        return (batch.weight * error.square()).mean()

    def actor_loss(self, nets: Networks, batch: Batch) -> Tensor:
        return -self.values(nets, batch.observation).mean()
