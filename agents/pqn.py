"""Parallelised Q-networks (Gallici et al., 2025): Q-learning with no replay and no target network.

It learns from each round's Q(lambda) returns. Layer normalisation keeps that stable.
"""

from typing import Any

import torch
from gymnasium import Space, spaces
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from rollcast.agents import (
    ACTIVATIONS,
    FORBIDDEN,
    Activation,
    Batch,
    Categorical,
    Fixed,
    Networks,
    OnPolicy,
    OnPolicyConfig,
    Schedule,
    gae,
)

_FIRST_EPSILON = 0.99
"""The initial epsilon. It is below 1, so that the greedy action is always the most likely."""


class PQNConfig(OnPolicyConfig):
    unroll: Fixed[PositiveInt] = 32
    minibatch: Fixed[PositiveInt | None] = 128
    epochs: PositiveInt = 4
    lr: PositiveFloat = 5e-4
    lr_schedule: Schedule = "linear"
    max_grad_norm: PositiveFloat | None = 10.0
    activation: Fixed[Activation] = "relu"
    q_lambda: float = Field(default=0.65, ge=0, le=1)
    final_epsilon: float = Field(default=0.05, ge=0, lt=1)
    exploration_fraction: float = Field(default=0.1, gt=0, le=1)
    """The part of the schedule over which epsilon falls."""
    # It has no policy gradient, and no sequences.
    entropy_coef: float = Field(default=0, ge=0, le=0)
    recurrent: None = None


class QNetwork(nn.Module):
    epsilon: Tensor

    def __init__(
        self, encoder: Any, hidden: tuple[int, ...], actions: int, config: PQNConfig
    ) -> None:
        super().__init__()
        width = encoder.width
        layers: list[nn.Module] = [encoder] if hidden else [encoder, nn.LayerNorm(width)]
        for units in hidden:
            layers += [nn.Linear(width, units, config.bias), nn.LayerNorm(units)]
            layers.append(ACTIVATIONS[config.activation]())
            width = units
        self.layers = nn.Sequential(*layers, nn.Linear(width, actions, config.bias))
        self.register_buffer("epsilon", torch.tensor(_FIRST_EPSILON))  # buffers reach the actors

    def forward(self, observation: Any) -> Tensor:
        return self.layers(observation)


class PQN(OnPolicy[PQNConfig]):
    Config = PQNConfig
    acts_with = ("value",)

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        return isinstance(action_space, spaces.Discrete)

    def networks(self) -> Networks:
        space: Any = self.description.action_space
        sizes = self.hidden_sizes(), int(space.n)
        return {"value": QNetwork(self.make_encoder(), *sizes, self.config)}

    def act(self, nets: Networks, observation: Any) -> Categorical:
        """Return the epsilon-greedy distribution."""
        epsilon: Any = nets["value"].epsilon
        values = self._allowed_values(nets, observation)
        allowed = values > FORBIDDEN
        is_best = torch.arange(values.shape[1], device=values.device) == values.argmax(1, True)
        probs = (1 - epsilon) * is_best + epsilon * allowed / allowed.sum(1, keepdim=True)
        return Categorical(probs.log(), probs > 0)

    def values(self, nets: Networks, observation: Any) -> Tensor:
        return self._allowed_values(nets, observation).amax(1)

    def targets(self, nets: Networks, rollout: Batch) -> dict[str, Tensor]:
        self._set_epsilon(nets)
        # With the greedy action's values, GAE's sum telescopes into Peng's Q(lambda) return.
        advantage = gae(
            reward=rollout.reward,
            value=rollout.value,
            next_value=rollout.next_value,
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            gamma=self.config.gamma,
            lam=self.config.q_lambda,
        )
        return {"target": rollout.value + advantage}

    def loss(self, nets: Networks, batch: Batch) -> Tensor:
        taken = nets["value"](batch.observation).gather(1, batch.action.unsqueeze(1)).squeeze(1)
        return self.config.value_coef * nn.functional.mse_loss(taken, batch.target)

    def _allowed_values(self, nets: Networks, observation: Any) -> Tensor:
        values = nets["value"](observation)
        allowed = self.action_mask(observation)
        return values if allowed is None else values.masked_fill(~allowed, FORBIDDEN)

    def _set_epsilon(self, nets: Networks) -> None:
        config = self.config
        length = (config.schedule_steps or 0) * config.exploration_fraction
        remaining = (1 - self.scheduled("steps") / length).clamp(min=0) if length else 0.0
        epsilon = config.final_epsilon + remaining * (_FIRST_EPSILON - config.final_epsilon)
        nets["value"].get_buffer("epsilon").fill_(epsilon)
        self.log("rollout/exploration_rate", epsilon)
