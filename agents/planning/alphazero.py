"""AlphaZero (Silver et al., 2018), with Gumbel search (Danihelka et al., 2022).

The actors search before each action. The policy learns what the search found, and the value learns
what came of it. It learns from each round's steps, and keeps no older ones.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from rollcast.accel.backend import Backend
from rollcast.agents import Activation, Batch, Fixed, Networks, OnPolicy, OnPolicyConfig, gae
from rollcast.agents.common.interface import MAX_SIMULATIONS, Learner, NamedArrays, Policy, Rank
from rollcast.agents.search.policy import SEARCH, SearchPolicy, Settings, check_searchable
from rollcast.agents.training.from_rounds import RoundLearner
from rollcast.runtime.config import Fraction


class AlphaZeroConfig(OnPolicyConfig):
    simulations: int = Field(default=32, ge=2, le=MAX_SIMULATIONS)
    unroll: Fixed[PositiveInt] = 32
    minibatch: Fixed[PositiveInt | None] = 128
    epochs: PositiveInt = 2
    activation: Fixed[Activation] = "relu"
    lr: PositiveFloat = 1e-3
    value_coef: PositiveFloat = 1.0
    gae_lambda: Fraction = 0.8
    search_value_share: Fraction = 0.5
    """How much of the value's target is the search's own estimate, and not the return."""

    prior_temperature: float = Field(default=2.0, ge=1)
    """Flattens the policy for the search. At 1, each round makes it surer, even among equals."""
    random_share: Fraction = 0.1
    """The share of actions that are random, so that it also meets the positions of other play."""
    random_opening: NonNegativeInt = 0
    """The chance of a random action falls from 1 to 0 over this many of an episode's steps."""

    @property
    def searches(self) -> bool:
        return True


class AlphaZero(OnPolicy[AlphaZeroConfig]):
    Config = AlphaZeroConfig
    acts_with = ("policy", "value")

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        return isinstance(action_space, spaces.Discrete)

    def networks(self) -> Networks:
        check_searchable(self.config, self.description)
        return super().networks()

    def targets(self, nets: Networks, rollout: Batch) -> dict[str, Tensor]:
        # What comes of a random action says nothing of the search's own play.
        is_random = rollout.search_ignored
        precedes_random = torch.cat([is_random[1:], torch.zeros_like(is_random[:1])])
        advantage = gae(
            reward=rollout.reward,
            value=rollout.value,
            next_value=rollout.next_value,
            terminated=rollout.terminated,
            truncated=rollout.truncated | precedes_random,
            gamma=self.config.gamma,
            lam=self.config.gae_lambda,
        )
        outcome = rollout.search_value.where(is_random, rollout.value + advantage)
        share = self.config.search_value_share
        return {"target": share * rollout.search_value + (1 - share) * outcome}

    def loss(self, nets: Networks, batch: Batch) -> Tensor:
        policy = nets["policy"](batch.observation)
        policy_loss = -(batch.search_policy * policy.log_probs).sum(1).mean()
        value_loss = nn.functional.mse_loss(nets["value"](batch.observation), batch.target)
        entropy = policy.entropy().mean()
        self.log("train/policy_loss", policy_loss)
        self.log("train/value_loss", value_loss)
        self.log("train/entropy_loss", -entropy)
        bonus = self.scheduled("entropy_coef") * entropy
        return policy_loss + self.config.value_coef * value_loss - bonus

    def rollout_policy(self, backend: Backend, weights: NamedArrays) -> Policy:
        policy: Any = self.policy(backend, weights)
        return SearchPolicy(policy.step, self.description, Settings(*weights[SEARCH]))

    def learner(self, rank: Rank) -> Learner:
        return _SearchLearner(self, rank)


class _SearchLearner(RoundLearner):
    def weights(self) -> NamedArrays:
        config = self.agent.config
        exploration = config.prior_temperature, config.random_share, config.random_opening
        scale = self.statistics.reward_scale
        settings = Settings(config.simulations, config.gamma, scale, *exploration)
        return super().weights() | {SEARCH: np.array(settings)}
