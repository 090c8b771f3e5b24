"""Truncated quantile critics (Kuznetsov et al., 2020).

This is SAC whose critics each predict quantiles of the return. Leaving the highest ones out of the
target controls overestimation more finely than taking the lower of two critics does.
"""

from typing import Any, Self

import torch
from gymnasium import Space, spaces
from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from rollcast.agents import SAC, Batch, Fixed, Networks, SACConfig


class TQCConfig(SACConfig):
    critics: Fixed[PositiveInt] = 2
    quantiles: Fixed[PositiveInt] = 25
    dropped_quantiles: NonNegativeInt = 2
    """The number of highest quantiles that the target leaves out, for each critic."""

    @model_validator(mode="after")
    def _keeps_a_quantile(self) -> Self:
        if self.dropped_quantiles >= self.quantiles:
            raise ValueError("dropped_quantiles should be less than quantiles")
        return self


def quantile_loss(quantiles: Tensor, target: Tensor) -> Tensor:
    """Return each row's Huber quantile loss, for [critics, N, Q] quantiles and [N, K] samples."""
    count = quantiles.shape[2]
    levels = (torch.arange(count, device=target.device).unsqueeze(1) + 0.5) / count
    predicted, sample = torch.broadcast_tensors(quantiles.unsqueeze(3), target.unsqueeze(1))
    weight = torch.where(sample < predicted, 1 - levels, levels)
    huber = torch.nn.functional.huber_loss(predicted, sample, reduction="none")
    return (weight * huber).mean((0, 2, 3))


class TQC(SAC):
    Config = TQCConfig
    config: TQCConfig

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        return isinstance(action_space, spaces.Box) and super().handles(action_space)

    def make_critics(self, count: int, outputs: int | None = None) -> torch.nn.Module:
        return super().make_critics(self.config.critics, self.config.quantiles)

    def values(self, nets: Networks, observation: Any) -> Tensor:
        return nets["critic"](observation, self.act(nets, observation).mode).mean((0, 2))

    def value_and_entropy(
        self, nets: Networks, critic: str, observation: Any
    ) -> tuple[Tensor, Tensor]:
        action, log_prob = self.act(nets, observation).rsample_with_log_prob()
        return nets[critic](observation, action).mean((0, 2)), -log_prob

    def critic_loss(self, nets: Networks, batch: Batch) -> Tensor:
        config = self.config
        with torch.no_grad():
            next_action, log_prob = self.act(nets, batch.next_observation).rsample_with_log_prob()
            pooled = torch.cat(list(nets["target_critic"](batch.next_observation, next_action)), 1)
            kept = config.critics * (config.quantiles - config.dropped_quantiles)
            lowest = pooled.topk(kept, largest=False, sorted=False).values
            soft = lowest - nets["temperature"]() * log_prob.unsqueeze(1)
            target = batch.reward.unsqueeze(1) + batch.discount.unsqueeze(1) * soft
        quantiles = nets["critic"](batch.observation, batch.action)
        self.set_priorities(quantiles.mean((0, 2)) - target.mean(1))
        return (batch.weight * quantile_loss(quantiles, target)).mean()
