"""The base of agents that learn from each round's own steps, and then discard them."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rollcast.agents.bases.neural import NeuralAgent
from rollcast.agents.common import distributions
from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.interface import Learner, Rank
from rollcast.agents.common.settings import OnPolicyConfig, PolicyGradientConfig
from rollcast.agents.networks import modules
from rollcast.agents.training.from_episodes import EpisodeLearner
from rollcast.agents.training.from_rounds import RoundLearner
from rollcast.proto.spaces import leaf_spaces

C = TypeVar("C", bound=PolicyGradientConfig)


class OnPolicy(NeuralAgent[C]):
    """The base class of on-policy agents. A subclass defines `targets` and `loss`."""

    Config: ClassVar[type[Any]] = OnPolicyConfig
    acts_with: ClassVar[tuple[str, ...]] = ("policy",)
    whole_episodes: ClassVar[bool] = False
    """Whether steps are kept until their returns are known, in place of a value network."""

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        return all(map(_has_distribution, leaf_spaces(action_space)))

    @property
    def has_critic(self) -> bool:
        return not self.whole_episodes

    def networks(self) -> Networks:
        """Return `policy`, which gives a distribution, and `value`, which gives [N] values.

        They share any CNN, recurrent core or `agent.network`, if they read the same keys.
        """
        critic_features = self.critic_features if self.has_critic else None
        return modules.policy_and_value(self.policy_features, critic_features, self.distribution)

    def distribution(self, outputs: Tensor, allowed: Tensor | None) -> Any:
        """Turn the policy head's outputs, and any action mask, into a distribution."""
        return distributions.for_space(self.description.action_space, outputs, allowed)

    def act(self, nets: Networks, observation: Any) -> Any:
        return nets["policy"](observation)

    def values(self, nets: Networks, observation: Any) -> Tensor:
        if "value" not in nets:
            return super().values(nets, observation)
        return nets["value"](observation)

    @abstractmethod
    def targets(self, nets: Networks, rollout: Batch) -> dict[str, Tensor]:
        """Return [T, B] tensors by name, such as advantages. `loss` gets their rows in a batch."""

    @abstractmethod
    def loss(self, nets: Networks, batch: Batch) -> Tensor:
        """Return the scalar to minimise on one minibatch."""

    def standardize(self, tensor: Tensor) -> Tensor:
        """Return the tensor scaled to mean 0 and standard deviation 1, over all ranks' elements."""
        x = tensor.double()
        sums = torch.stack([x.new_full((), x.numel()), x.sum(), x.square().sum()])
        count, total, squares = self.mean_over_ranks(sums)
        mean = total / count
        std = (squares / count - mean.square()).clamp(min=0).sqrt()
        return ((x - mean) / (std + 1e-8)).to(tensor.dtype)

    def stop_if(self, condition: Tensor) -> None:
        """If the condition holds, skip this update and the rest of the round's.

        It must be the same on every rank, as a comparison of `mean_over_ranks` is.
        """
        self._training.stop_if(condition)

    def adapt_rate(self, kl: Tensor) -> None:
        """Under `lr_schedule=adaptive`, steer the rate by this KL divergence over all ranks."""
        self._training.adapt_rate(kl)

    def learner(self, rank: Rank) -> Learner:
        return (EpisodeLearner if self.whole_episodes else RoundLearner)(self, rank)


def _has_distribution(space: Space) -> bool:
    if isinstance(space, spaces.Box):
        return np.issubdtype(space.dtype, np.floating)
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
