"""A user's network with every kind of state. A stored run names it, so it must not change."""

from torch import nn


class Regularized(nn.Sequential):
    def __init__(self, observation_space):
        frozen = nn.Linear(observation_space.shape[0], 6).requires_grad_(False)
        super().__init__(frozen, nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 5), nn.Tanh())
