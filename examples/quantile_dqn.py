"""A whole new algorithm: quantile regression DQN (Dabney et al., 2018).

rollcast train agent=examples/quantile_dqn.py:QuantileDQN training.steps=20000
"""

import torch
from gymnasium.spaces import Discrete
from torch import nn

from rollcast.agents import OffPolicy


class QuantileDQN(OffPolicy):
    class Config(OffPolicy.Config):
        quantiles: int = 10
        lr: float = 2e-3
        tau: float = 0.05
        n_step: int = 3
        minibatch: int = 128
        updates_per_step: float = 0.125

    acts_with = ("quantiles",)
    target_networks = ("quantiles",)

    @classmethod
    def handles(cls, action_space):
        return isinstance(action_space, Discrete)

    def networks(self):
        """Return one network, which gives [N, actions, quantiles] returns."""
        shape = int(self.description.action_space.n), self.config.quantiles
        network = self.make_network(outputs=shape[0] * shape[1])
        return {"quantiles": nn.Sequential(network, nn.Unflatten(1, shape))}

    def values(self, nets, observation):
        return nets["quantiles"](observation).mean(2)

    def act(self, nets, observation):
        return self.values(nets, observation).argmax(1)

    def epsilon(self, steps):
        return max(0.05, 1 - steps / 4000)

    def loss(self, nets, batch):
        rows = torch.arange(len(batch.action), device=batch.action.device)
        with torch.no_grad():
            after = nets["target_quantiles"](batch.next_observation)
            best = after[rows, after.mean(2).argmax(1)]
            target = batch.reward[:, None] + batch.discount[:, None] * best
        quantiles = nets["quantiles"](batch.observation)[rows, batch.action]

        error = target[:, None, :] - quantiles[:, :, None]
        count = self.config.quantiles
        levels = (torch.arange(count, device=error.device)[:, None] + 0.5) / count
        huber = nn.functional.huber_loss(error, torch.zeros_like(error), reduction="none")
        losses = ((levels - (error < 0).float()).abs() * huber).mean(2).sum(1)
        self.set_priorities(losses)
        return (batch.weight * losses).mean()
