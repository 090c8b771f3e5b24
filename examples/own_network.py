"""A network of your own, with any agent:

rollcast train agent.network=examples/own_network.py:Residual agent.network_kwargs.width=32
"""

import gymnasium as gym
import torch
from torch import nn


class Residual(nn.Module):
    """Takes a batch of observations to a batch of features. The agent adds its own heads."""

    def __init__(self, observation_space: gym.Space, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Linear(gym.spaces.flatdim(observation_space), width)
        self.block = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.Tanh())

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        x = self.embed(observation.flatten(1))
        return x + self.block(x)
