"""Implicit Q-learning (Kostrikov et al., 2022): clones the data set's better actions.

Its values are an upper expectile of the critics' over the actions that were really taken, so no
critic is ever asked about one that was not. Advantages are standardised, so that one
`advantage_weight` suits any scale of rewards.
"""

import math

import torch
from gymnasium import Space, spaces
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from rollcast.agents import BC, Batch, Fixed, Networks, OfflineConfig, Schedule

_MAX_WEIGHT = 100


class IQLConfig(OfflineConfig):
    hidden: Fixed[tuple[PositiveInt, ...] | None] = (256, 256)
    lr_schedule: Schedule = "cosine"
    max_grad_norm: PositiveFloat | None = None
    normalize_rewards: Fixed[bool] = True
    rescale_actions: Fixed[bool] = True
    tau: float = Field(default=0.005, ge=0, le=1)
    expectile: float = Field(default=0.7, gt=0, lt=1)
    """The value's expectile. 0.5 values the data's own policy, and nearer 1 its best actions."""
    advantage_weight: NonNegativeFloat = 3.0
    """The paper's inverse temperature. 0 is cloning."""


class IQL(BC):
    Config = IQLConfig
    config: IQLConfig
    target_networks = ("critic",)
    reads_rewards = True

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        is_simple = isinstance(action_space, spaces.Box | spaces.Discrete)
        return is_simple and super().handles(action_space)

    def networks(self) -> Networks:
        value = self.make_network(1, 0.1, critic=True)
        return super().networks() | {"critic": self.make_critics(2), "state_value": value}

    def values(self, nets: Networks, observation: Tensor) -> Tensor:
        return nets["state_value"](observation).squeeze(1)

    def loss(self, nets: Networks, batch: Batch) -> Tensor:
        config = self.config
        action = nets["rescale"](batch.action) if "rescale" in nets else batch.action
        with torch.no_grad():
            action_value = nets["target_critic"](batch.observation, action).amin(0)
            target = batch.reward + batch.discount * self.values(nets, batch.next_observation)
        advantage = action_value - self.values(nets, batch.observation)
        side = torch.where(advantage > 0, config.expectile, 1 - config.expectile)
        value_loss = (side * advantage.square()).mean()
        critic_loss = (nets["critic"](batch.observation, action) - target).square().mean(1).sum()
        self.log("train/value_loss", value_loss)
        self.log("train/critic_loss", critic_loss)
        exponent = config.advantage_weight * self.standardize(advantage.detach())
        weight = exponent.clamp(max=math.log(_MAX_WEIGHT)).exp()
        # Each term trains only its own networks.
        return value_loss + critic_loss + super().loss(nets, batch.replace(weight=weight))
