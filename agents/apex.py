"""Ape-X (Horgan et al., 2018): DQN with asynchronous actors, which compute initial priorities.

Each environment explores with its own epsilon.
"""

from typing import Any

from gymnasium import Space, spaces
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from rollcast.agents.bases.off_policy import OffPolicy
from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.settings import Fixed, QLearningConfig
from rollcast.agents.dqn import q_learning_loss
from rollcast.runtime.config import Fraction


class ApexConfig(QLearningConfig):
    unroll: Fixed[PositiveInt] = 16
    double: bool = True
    dueling: Fixed[bool] = True
    n_step: PositiveInt = 3
    prioritized: Fixed[bool] = True
    epsilon: Fraction = 0.4
    epsilon_spread: NonNegativeFloat = 7.0
    """The spread of epsilon: environments' exponents of `epsilon` range from 1 to 1 + this."""
    max_lag: Fixed[NonNegativeInt] = 4

    @property
    def lag_bound(self) -> int:
        return self.max_lag


class Apex(OffPolicy[ApexConfig]):
    Config = ApexConfig
    acts_with = ("q",)
    target_networks = ("q",)
    actors_set_priorities = True

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        return isinstance(action_space, spaces.Discrete)

    def networks(self) -> Networks:
        return {"q": self.make_q_network(self.config.dueling)}

    def act(self, nets: Networks, observation: Any) -> Tensor:
        return nets["q"](observation).argmax(1)

    def values(self, nets: Networks, observation: Any) -> Tensor:
        return nets["q"](observation)

    def epsilon_by_env(self, place: Tensor) -> Tensor:
        return self.config.epsilon ** (1 + self.config.epsilon_spread * place)

    def loss(self, nets: Networks, batch: Batch) -> Tensor:
        return q_learning_loss(self, nets, batch)

    def target_rate(self, update: int) -> float:
        return 1.0 if update % self.config.target_every == 0 else 0.0
