"""PPO with networks and a distribution that use nothing of Rollcast's."""

import torch
from torch import nn

from rollcast.agents import PPO


class Logits(nn.Linear):
    def forward(self, observation):
        return torch.distributions.Categorical(logits=super().forward(observation))


class PlainTorch(PPO):
    def networks(self):
        return {"policy": Logits(4, 2), "value": nn.Sequential(nn.Linear(4, 1), nn.Flatten(0))}
