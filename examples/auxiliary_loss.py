"""PPO whose encoder also learns to predict how the observation will change.

rollcast train agent=examples/auxiliary_loss.py:Predictive \
    agent.network=examples/auxiliary_loss.py:Encoder agent.normalize_rewards=true

Rewards are normalised so that the value's error does not swamp the shared encoder.
"""

import torch
from torch import nn
from torch.nn.functional import mse_loss, one_hot

from rollcast.agents import PPO

FEATURES = 64


class Encoder(nn.Sequential):
    """The encoder that the policy, the value and the prediction share."""

    def __init__(self, observation_space):
        inputs = observation_space.shape[0]
        super().__init__(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, FEATURES), nn.Tanh())


class Predictive(PPO):
    class Config(PPO.Config):
        prediction_coef: float = 10.0

    def networks(self):
        actions = self.description.action_space.n
        dynamics = nn.Linear(FEATURES + actions, self.description.observation_space.shape[0])
        return super().networks() | {"dynamics": dynamics}

    def loss(self, nets, batch):
        features = nets["policy"].encoder(batch.observation)
        action = one_hot(batch.action, self.description.action_space.n)
        predicted = nets["dynamics"](torch.cat([features, action], 1))
        error = mse_loss(predicted, batch.next_observation - batch.observation)
        self.log("train/prediction_error", error)
        return super().loss(nets, batch) + self.config.prediction_coef * error
