"""Soft actor-critic (Haarnoja et al., 2018), with its temperature learned."""

import math
from typing import Any

from gymnasium import Space
from pydantic import NonNegativeFloat, PositiveFloat

from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.lazy_torch import Tensor, distributions, modules, torch
from rollcast.agents.common.neural import Fixed
from rollcast.agents.common.off_policy import ContinuousConfig, OffPolicy, is_bounded_box

_LOG_STD_RANGE = -20.0, 2.0


class SACConfig(ContinuousConfig):
    lr: PositiveFloat = 3e-4
    noise_std: NonNegativeFloat = 0.0
    temperature: Fixed[PositiveFloat] = 1.0
    """The initial weight of the entropy bonus."""
    learn_temperature: bool = True
    target_entropy: float | None = None
    """The entropy that the temperature aims for. None means minus the action's size."""


class SAC(OffPolicy[SACConfig]):
    Config = SACConfig
    acts_with = ("actor",)
    target_networks = ("critic",)

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        return is_bounded_box(action_space)

    def networks(self) -> Networks:
        return {
            "actor": self.make_actor(outputs_per_action=2),
            "critic": self.make_critics(2),
            "temperature": modules.PositiveScalar(self.config.temperature),
        }

    def act(self, nets: Networks, observation: Any) -> Any:
        mean, log_std = nets["actor"](observation).chunk(2, dim=1)
        return distributions.SquashedGaussian(mean, log_std.clamp(*_LOG_STD_RANGE))

    def values(self, nets: Networks, observation: Any) -> Tensor:
        return nets["critic"](observation, self.act(nets, observation).mode).amin(0)

    def critic_loss(self, nets: Networks, batch: Batch) -> Tensor:
        with torch.no_grad():
            next_action, log_prob = self.act(nets, batch.next_observation).rsample_with_log_prob()
            next_value = nets["target_critic"](batch.next_observation, next_action).amin(0)
            soft_value = next_value - nets["temperature"]() * log_prob
            target = batch.reward + batch.discount * soft_value
        errors = nets["critic"](batch.observation, batch.action) - target
        self.set_priorities(errors[0])
        return (batch.weight * errors.square()).mean(1).sum()

    def actor_loss(self, nets: Networks, batch: Batch) -> Tensor:
        temperature = nets["temperature"]().detach()
        action, log_prob = self.act(nets, batch.observation).rsample_with_log_prob()
        value = nets["critic"](batch.observation, action).amin(0)
        batch.entropy = -log_prob.detach().mean()
        self.log("train/ent_coef", temperature)
        self.log("train/entropy_loss", -batch.entropy)
        return (temperature * log_prob - value).mean()

    def temperature_loss(self, nets: Networks, batch: Batch) -> Tensor:
        if "entropy" not in batch:  # a subclass has its own `actor_loss`
            _, log_prob = self.act(nets, batch.observation).rsample_with_log_prob()
            batch.entropy = -log_prob.detach().mean()
        target = self.config.target_entropy
        if target is None:
            target = -math.prod(batch.action.shape[1:])
        return nets["temperature"]().log() * (batch.entropy - target)

    def is_due(self, network: str, update: int) -> bool:
        return network != "temperature" or self.config.learn_temperature
