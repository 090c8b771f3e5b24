"""Soft actor-critic (Haarnoja et al., 2018), with its temperature learned.

With Discrete actions, it sums over them in place of sampling one (Christodoulou, 2019).
"""

import math
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from rollcast.agents.bases.off_policy import OffPolicy
from rollcast.agents.common import distributions
from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.settings import ContinuousConfig, Fixed
from rollcast.agents.networks import modules

_LOG_STD_RANGE = -20.0, 2.0
_DISCRETE_ENTROPY_SHARE = 0.3


class SACConfig(ContinuousConfig):
    lr: PositiveFloat = 3e-4
    noise_std: NonNegativeFloat = 0.0
    temperature: Fixed[PositiveFloat] = 1.0
    """The initial weight of the entropy bonus."""
    learn_temperature: bool = True
    target_entropy: float | None = None
    """The entropy that the temperature aims for.

    None means minus a Box action's size, or a share of the most that Discrete actions can have.
    """


class SAC(OffPolicy[SACConfig]):
    Config = SACConfig
    acts_with = ("actor",)
    target_networks: ClassVar[tuple[str, ...]] = ("critic",)

    def networks(self) -> Networks:
        return {
            "actor": self.make_actor(outputs_per_action=2),
            "critic": self.make_critics(2),
            "temperature": modules.PositiveScalar(self.config.temperature),
        }

    def act(self, nets: Networks, observation: Any) -> Any:
        outputs = nets["actor"](observation)
        if self._is_discrete:
            return distributions.Categorical(outputs)
        mean, log_std = outputs.chunk(2, dim=1)
        return distributions.SquashedGaussian(mean, log_std.clamp(*_LOG_STD_RANGE))

    def values(self, nets: Networks, observation: Any) -> Tensor:
        return nets["critic"](observation, self.act(nets, observation).mode).amin(0)

    def value_and_entropy(
        self, nets: Networks, critic: str, observation: Any
    ) -> tuple[Tensor, Tensor]:
        """Estimate the policy's value under the network `critic`, and its entropy. Both are [N]."""
        policy = self.act(nets, observation)
        if self._is_discrete:
            with torch.no_grad():
                values = nets[critic](observation).amin(0)
            return (policy.probs * values).sum(1), policy.entropy()
        action, log_prob = policy.rsample_with_log_prob()
        return nets[critic](observation, action).amin(0), -log_prob

    def critic_loss(self, nets: Networks, batch: Batch) -> Tensor:
        with torch.no_grad():
            value, entropy = self.value_and_entropy(nets, "target_critic", batch.next_observation)
            target = batch.reward + batch.discount * (value + nets["temperature"]() * entropy)
        errors = nets["critic"](batch.observation, batch.action) - target
        self.set_priorities(errors[0])
        return (batch.weight * errors.square()).mean(1).sum()

    def actor_loss(self, nets: Networks, batch: Batch) -> Tensor:
        temperature = nets["temperature"]().detach()
        value, entropy = self.value_and_entropy(nets, "critic", batch.observation)
        batch.entropy = entropy.detach().mean()
        self.log("train/ent_coef", temperature)
        self.log("train/entropy_loss", -batch.entropy)
        return -(value + temperature * entropy).mean()

    def temperature_loss(self, nets: Networks, batch: Batch) -> Tensor:
        if "entropy" not in batch:  # a subclass has its own `actor_loss`
            batch.entropy = self._entropy(nets, batch.observation).detach().mean()
        return nets["temperature"]().log() * (batch.entropy - self._target_entropy(batch))

    def is_due(self, network: str, update: int) -> bool:
        return network != "temperature" or self.config.learn_temperature

    @property
    def _is_discrete(self) -> bool:
        return isinstance(self.description.action_space, spaces.Discrete)

    def _entropy(self, nets: Networks, observation: Any) -> Tensor:
        policy = self.act(nets, observation)
        return policy.entropy() if self._is_discrete else -policy.rsample_with_log_prob()[1]

    def _target_entropy(self, batch: Batch) -> Any:
        space: Any = self.description.action_space
        if self.config.target_entropy is not None:
            return self.config.target_entropy
        if not self._is_discrete:
            return -math.prod(space.shape)
        allowed = self.action_mask(batch.observation)
        most = math.log(space.n) if allowed is None else allowed.sum(1).log().mean()
        return _DISCRETE_ENTROPY_SHARE * most
