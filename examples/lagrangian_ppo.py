"""PPO that keeps a cost under a limit, by a learned Lagrange multiplier (Ray et al., 2019).

rollcast train agent=examples/lagrangian_ppo.py:Lagrangian \
    environment.id=examples/lagrangian_ppo.py:Road training.steps=60000

With `agent=ppo` in its place, the throttle stays wide open.
"""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rollcast.agents import PPO, Fixed, gae


class Road(gym.Env):
    """A road that pays the speed, which follows the throttle. The cost is the speed squared."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.speed = 0.0
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.speed += (float(action[0]) - self.speed) / 2
        self.steps += 1
        observation = np.array([self.speed], np.float32)
        return observation, self.speed, False, self.steps == 50, {"cost": self.speed**2}


class Lagrangian(PPO):
    class Config(PPO.Config):
        cost_limit: float = 0.25
        """The most that a step may cost on average."""
        multiplier_lr: float = 0.5
        gamma: float = 0.9
        info_keys: Fixed[list[str]] = ["cost"]

    def networks(self):
        multiplier = nn.Module()
        multiplier.register_buffer("value", torch.ones(()))  # a buffer is saved with the run
        cost_value = self.make_network(1, critic=True)
        return super().networks() | {"cost_value": cost_value, "multiplier": multiplier}

    def targets(self, nets, rollout):
        config = self.config
        cost = rollout.info["cost"]
        multiplier = nets["multiplier"].value
        excess = self.mean_over_ranks(cost.mean()) - config.cost_limit
        multiplier.add_(config.multiplier_lr * excess).clamp_(min=0)
        self.log("train/multiplier", multiplier)

        value = nets["cost_value"](rollout.observation).view_as(cost)
        next_value = nets["cost_value"](rollout.next_observation).view_as(cost)
        ends = {"terminated": rollout.terminated, "truncated": rollout.truncated}
        rates = {"gamma": config.gamma, "lam": config.gae_lambda}
        risk = gae(reward=cost, value=value, next_value=next_value, **ends, **rates)
        gain = super().targets(nets, rollout)["target"] - rollout.value
        return {
            "advantage": self.standardize(gain - multiplier * risk),
            "target": rollout.value + gain,
            "cost_target": value + risk,
        }

    def cost_value_loss(self, nets, batch):
        return (
            (nets["cost_value"](batch.observation).squeeze(1) - batch.cost_target).square().mean()
        )
