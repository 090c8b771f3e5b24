"""The shared layers of OpenSpiel's MLP, which also reads a plane of the empty cells."""

import torch
from torch import nn


class Torso(nn.Sequential):
    def __init__(self, space, width):
        super().__init__(nn.Linear(126, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())

    def forward(self, observation):
        stones = observation["observation"]
        return super().forward(torch.cat([stones, 1 - stones.sum(3, keepdim=True)], 3).flatten(1))
