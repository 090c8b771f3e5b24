"""Deep Q-networks (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016)."""

from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from rollcast.agents.bases.off_policy import OffPolicy
from rollcast.agents.common.batch import Batch, Networks
from rollcast.agents.common.settings import QLearningConfig
from rollcast.runtime.config import Fraction


class DQNConfig(QLearningConfig):
    final_epsilon: Fraction = 0.05
    exploration_fraction: Fraction = 0.1
    """The part of the schedule over which epsilon falls from 1."""


def q_learning_loss(agent: OffPolicy, nets: Networks, batch: Batch) -> Tensor:
    """Return the Huber loss of the TD error, weighted for prioritised replay."""
    config = agent.config
    with torch.no_grad():
        next_values = nets["target_q"](batch.next_observation)
        chooser = nets["q"](batch.next_observation) if config.double else next_values
        next_value = next_values.gather(1, chooser.argmax(1, keepdim=True))[:, 0]
        target = batch.reward + batch.discount * next_value
    value = nets["q"](batch.observation).gather(1, batch.action[:, None])[:, 0]
    agent.set_priorities(value - target)
    huber = torch.nn.functional.huber_loss(value, target, "none", config.huber_delta)
    return (batch.weight * huber).mean()


class DQN(OffPolicy[DQNConfig]):
    Config = DQNConfig
    acts_with = ("q",)
    target_networks = ("q",)

    @classmethod
    def handles(cls, action_space: Space) -> bool:
        return isinstance(action_space, spaces.Discrete)

    def networks(self) -> Networks:
        return {"q": self.make_q_network(self.config.dueling)}

    def act(self, nets: Networks, observation: Any) -> Tensor:
        return nets["q"](observation).argmax(1)

    def values(self, nets: Networks, observation: Any) -> Tensor:
        return nets["q"](observation)

    def epsilon(self, steps: int) -> float:
        config = self.config
        fraction = config.exploration_fraction if config.schedule_steps else 0
        remaining = max(0.0, 1 - config.progress(steps) / fraction) if fraction else 0.0
        return config.final_epsilon + remaining * (1 - config.final_epsilon)

    def loss(self, nets: Networks, batch: Batch) -> Tensor:
        return q_learning_loss(self, nets, batch)

    def target_rate(self, update: int) -> float:
        return 1.0 if update % self.config.target_every == 0 else 0.0
