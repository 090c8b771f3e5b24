"""Behavioural cloning: makes the actions in a data set of demonstrations likely.

It fits PPO's `policy` and, where SAC can act, SAC's `actor` too. Either agent can then go on from
its own network, with `init_from`.
"""

from typing import ClassVar

import torch
from gymnasium import spaces
from torch import Tensor

from rollcast.agents import (
    SAC,
    Batch,
    Categorical,
    Networks,
    Offline,
    OfflineConfig,
    SquashedGaussian,
)

_LOG_STD_RANGE = -5.0, 2.0
_MAX_SQUASHED_ACTION = 0.99
"""The bound on a demonstrated action for SAC's actor, since a tanh never reaches 1."""


class Rescale(torch.nn.Module):
    """Takes actions from a Box's bounds to those of SAC's actor."""

    bounds: Tensor

    def __init__(self, box: spaces.Box) -> None:
        super().__init__()
        bounds = [box.low.ravel().tolist(), box.high.ravel().tolist()]
        self.register_buffer("bounds", torch.tensor(bounds))

    def forward(self, action: Tensor) -> Tensor:
        low, high = self.bounds
        scaled = 2 * (action - low) / (high - low).clamp(min=1e-8) - 1
        return scaled.clamp(-_MAX_SQUASHED_ACTION, _MAX_SQUASHED_ACTION)


class BC(Offline[OfflineConfig]):
    Config = OfflineConfig
    reads_rewards: ClassVar[bool] = False

    def networks(self) -> Networks:
        space = self.description.action_space
        nets = super().networks()
        if SAC.handles(space):
            nets["actor"] = self.make_actor(outputs_per_action=2)
            if isinstance(space, spaces.Box):
                nets["rescale"] = Rescale(space)
        return nets

    def loss(self, nets: Networks, batch: Batch) -> Tensor:
        loss = -(batch.weight * nets["policy"](batch.observation).log_prob(batch.action)).mean()
        self.log("train/policy_loss", loss)
        if "actor" not in nets:
            return loss
        return loss - (batch.weight * self._actor_log_prob(nets, batch)).mean()

    def _actor_log_prob(self, nets: Networks, batch: Batch) -> Tensor:
        outputs = nets["actor"](batch.observation)
        if "rescale" not in nets:
            return Categorical(outputs).log_prob(batch.action)
        mean, log_std = outputs.chunk(2, dim=1)
        actor = SquashedGaussian(mean, log_std.clamp(*_LOG_STD_RANGE))
        return actor.log_prob(nets["rescale"](batch.action))
