"""Subclasses that a resume can repeat, or cannot."""

import torch

from rollcast.agents import PPO


class CountingPPO(PPO):
    calls = 0

    def loss(self, nets, batch):
        self.calls += 1
        return super().loss(nets, batch) * (1 + self.calls % 3)


class NoisyPPO(PPO):
    def loss(self, nets, batch):
        return super().loss(nets, batch) * (1 + torch.rand(()))
