"""PPO with its loss overridden, which makes it learn through torch as a user's subclass does."""

from rollcast.agents import PPO


class OwnLoss(PPO):
    def loss(self, nets, batch):
        return super().loss(nets, batch)
