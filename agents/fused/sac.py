"""SAC's fused learner."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rollcast.accel.backend import Arrays
from rollcast.agents.common.interface import Rank
from rollcast.agents.fused.continuous import ContinuousLearner
from rollcast.agents.fused.distributions import LOG_SQRT_2PI, LOG_STD_RANGE
from rollcast.agents.fused.synced_optimizer import SyncedOptimizer

if TYPE_CHECKING:
    from rollcast.agents.sac import SAC


class SquashedSample(NamedTuple):
    action: np.ndarray
    log_prob: np.ndarray
    backward: Callable[[Any, float], np.ndarray]
    """Takes a loss's gradients for `action` and each `log_prob`, and gives that for the outputs."""


def squashed_gaussian(outputs: np.ndarray, rng: np.random.Generator) -> SquashedSample:
    """Draw tanh(mean + std * noise). `outputs` are means, then log standard deviations."""
    mean = outputs[:, : outputs.shape[1] // 2]
    raw_log_std = outputs[:, outputs.shape[1] // 2 :]
    log_std = raw_log_std.clip(*LOG_STD_RANGE)
    noise = rng.standard_normal(mean.shape, np.float32)
    offset = np.exp(log_std) * noise
    action = np.tanh(mean + offset)
    magnitude = np.abs(mean + offset)
    log_slope = 2 * (
        math.log(2) - magnitude - np.log1p(np.exp(-2 * magnitude))
    )  # log(1 - tanh^2), safely
    log_prob = (-0.5 * noise * noise - log_std - LOG_SQRT_2PI - log_slope).sum(axis=1)

    def backward(d_action: np.ndarray, d_log_prob: float) -> np.ndarray:
        d_mean = d_action * (1 - action * action) + 2 * d_log_prob * action
        return np.concatenate(
            [d_mean, (d_mean * offset - d_log_prob) * (log_std == raw_log_std)], axis=1
        )

    return SquashedSample(action, log_prob, backward)


def sac_actor_loss(
    values: Arrays, log_prob: np.ndarray, temperature: float
) -> tuple[float, Arrays, float]:
    """Return the loss, and its gradients for both critics' values and for each `log_prob`."""
    n = len(log_prob)
    first, second = values
    loss = float(temperature * log_prob.sum() - np.minimum(first, second).sum()) / n
    return loss, [(first <= second) / -n, (first > second) / -n], temperature / n


class SACLearner(ContinuousLearner):
    agent: SAC
    program_name = "SACUpdate"
    critic_count = 2
    outputs_per_action = 2
    extra_parameters = 1  # the logarithm of the temperature

    def __init__(self, agent: SAC, rank: Rank) -> None:
        super().__init__(agent, rank)
        self.parameters[-1] = math.log(agent.config.temperature)
        rank.backend.push(self.parameters)
        self.optimizers["temperature"] = SyncedOptimizer(rank, agent, self.parameters[-1:])

    @property
    def temperature(self) -> float:
        self.rank.backend.pull(self.parameters[-1:])
        return math.exp(self.parameters[-1])

    def next_value(self, next_inputs: Arrays, rng: np.random.Generator) -> np.ndarray:
        sampled = squashed_gaussian(self.actor.infer(next_inputs)[0], rng)
        return self.min_target_q(next_inputs, sampled.action) - self.temperature * sampled.log_prob

    def update_actor(self, inputs: Arrays, lr: float, rng: np.random.Generator) -> dict[str, float]:
        config = self.agent.config
        temperature = self.temperature
        (outputs,), actor_tape = self.actor.forward(inputs)
        sampled = squashed_gaussian(outputs, rng)
        values, critic_tape = self.critic.forward([*inputs, sampled.action])
        loss, d_values, d_log_prob = sac_actor_loss(values, sampled.log_prob, temperature)
        d_action = self.critic.backward(critic_tape, d_values, to_inputs=True)[1][-1]
        gradient, _ = self.actor.backward(actor_tape, [sampled.backward(d_action, d_log_prob)])
        self.optimizers["actor"].step(gradient, lr)

        entropy = -float(sampled.log_prob.mean())
        if config.learn_temperature:
            target = config.target_entropy
            if target is None:
                target = -sampled.action.shape[1]
            self.optimizers["temperature"].step(np.array([entropy - target], np.float32), lr)
        return {
            "train/actor_loss": loss,
            "train/ent_coef": temperature,
            "train/entropy_loss": -entropy,
        }
