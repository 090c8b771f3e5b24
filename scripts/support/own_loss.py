"""PPO with a loss that a user might write: as large as the built-in one, and never calling it."""

import torch

from rollcast.agents import PPO


class OwnLoss(PPO):
    def loss(self, nets, batch):
        policy = nets["policy"](batch.observation)
        log_ratio = policy.log_prob(batch.action) - batch.log_prob
        ratio = torch.exp(log_ratio)
        clip = self.scheduled("clip")
        bounded = torch.clamp(ratio, 1 - clip, 1 + clip)
        surrogate = torch.maximum(-batch.advantage * ratio, -batch.advantage * bounded).mean()
        value_error = (nets["value"](batch.observation) - batch.target).square().mean()
        entropy = policy.entropy().mean()

        with torch.no_grad():
            self.log("train/approx_kl", (ratio - 1 - log_ratio).mean())
            self.log("train/clip_fraction", ((ratio - 1).abs() > clip).float().mean())
        self.log("train/policy_gradient_loss", surrogate)
        self.log("train/value_loss", value_error)
        self.log("train/entropy_loss", -entropy)
        bonus = self.scheduled("entropy_coef") * entropy
        return surrogate + self.config.value_coef * value_error - bonus
