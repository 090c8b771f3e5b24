"""Proximal policy optimisation (Schulman et al., 2017).

When acting runs ahead of learning, the policy that acted is older than the one that an update
starts from. The ratio is then clipped around the latter, and an importance weight makes up the
difference (Hilton et al., 2022). With no lag the two are one, and that weight is 1.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from rollcast.accel.backend import Backend
from rollcast.agents.actor_critic import ActorCritic, ActorCriticConfig, ActorCriticLearner
from rollcast.agents.descent import Schedule, average, descend, scheduled
from rollcast.agents.interface import Collective, Learner
from rollcast.agents.normalizers import Moments
from rollcast.agents.returns import explained_variance, gae
from rollcast.agents.rollout import Rollout
from rollcast.runtime.config import Fraction
from rollcast.runtime.seeding import stream

_MAX_LOG_WEIGHT = 1.0
"""Caps the importance weight, so that one stale step cannot swamp a minibatch."""


class PPOConfig(ActorCriticConfig):
    unroll: PositiveInt = 128
    minibatch: PositiveInt | None = 256
    epochs: PositiveInt = 10
    gae_lambda: Fraction = 0.95
    clip: PositiveFloat = 0.2
    clip_schedule: Schedule = "constant"
    target_kl: PositiveFloat | None = None
    """A round's updates stop once the KL divergence passes 1.5 times this."""


class Loss(NamedTuple):
    metrics: dict[str, float]
    d_log_prob: np.ndarray
    d_entropy: float
    d_value: np.ndarray


def ppo_loss(
    log_prob: np.ndarray,
    entropy: np.ndarray,
    value: np.ndarray,
    *,
    old_log_prob: np.ndarray,
    advantage: np.ndarray,
    target: np.ndarray,
    clip: float,
    value_coef: float,
    entropy_coef: float,
) -> Loss:
    """Return the loss's terms, and its gradients for the first three arguments. All are [N]."""
    n = len(log_prob)
    log_ratio = log_prob - old_log_prob
    ratio = np.exp(log_ratio)
    clipped = np.minimum(np.maximum(ratio, 1 - clip), 1 + clip)
    gain, clipped_gain = ratio * advantage, clipped * advantage
    error = value - target

    policy_loss = -float(np.minimum(gain, clipped_gain).sum()) / n
    value_loss = float(error @ error) / n
    entropy_loss = -float(entropy.sum()) / n
    metrics = {
        "train/loss": policy_loss + value_coef * value_loss + entropy_coef * entropy_loss,
        "train/policy_gradient_loss": policy_loss,
        "train/value_loss": value_loss,
        "train/entropy_loss": entropy_loss,
        "train/approx_kl": float((ratio - 1 - log_ratio).sum()) / n,
        "train/clip_fraction": np.count_nonzero(clipped != ratio) / n,
    }
    d_log_prob = gain * (gain <= clipped_gain) * (-1 / n)
    return Loss(metrics, d_log_prob, -entropy_coef / n, error * (2 * value_coef / n))


class PPO(ActorCritic[PPOConfig]):
    Config = PPOConfig

    def learner(self, backend: Backend, collective: Collective, seed: int) -> Learner:
        return _Learner(self, backend, collective, seed)


class _Learner(ActorCriticLearner):
    def __init__(self, agent: PPO, backend: Backend, collective: Collective, seed: int) -> None:
        super().__init__(agent, backend, collective, seed)
        self._config, self._seed = agent.config, seed

    def update(self, rollouts: Sequence[Rollout], steps: int) -> dict[str, float]:
        config, batch = self._config, self.prepare(rollouts)
        lr = self.learning_rate(steps)
        clip = scheduled(config.clip, config.clip_schedule, steps, config.schedule_steps)
        advantage = gae(
            reward=batch.reward,
            value=batch.value,
            next_value=batch.next_value,
            terminated=batch.terminated,
            truncated=batch.truncated,
            gamma=config.gamma,
            lam=config.gae_lambda,
        )
        target, old_log_prob = (batch.value + advantage).ravel(), batch.log_prob.ravel()
        weight = np.exp(np.minimum(batch.log_prob - batch.behaviour_log_prob, _MAX_LOG_WEIGHT))
        advantage = (weight * self._standardize(advantage, len(rollouts))).ravel()

        history, samples = [], 0
        for rows in self._minibatches(len(target), steps):
            (params, value), tape = self.model.forward([x.take(rows, 0) for x in batch.inputs])
            scores = self.agent.distribution.score(params, batch.sample[rows])
            loss = ppo_loss(
                scores.log_prob,
                scores.entropy,
                value[:, 0],
                old_log_prob=old_log_prob[rows],
                advantage=advantage[rows],
                target=target[rows],
                clip=clip,
                value_coef=config.value_coef,
                entropy_coef=config.entropy_coef,
            )
            d_params = scores.backward(loss.d_log_prob, loss.d_entropy)
            gradient, _ = self.model.backward(tape, [d_params, loss.d_value[:, None]])
            gradient, kl = average(self.collective, gradient, loss.metrics["train/approx_kl"])
            history.append(loss.metrics)
            if config.target_kl and kl > 1.5 * config.target_kl:
                break
            descend(self.optimizer, gradient, lr, config.max_grad_norm)
            samples += len(rows)

        return {
            **{name: sum(past[name] for past in history) / len(history) for name in history[0]},
            **self.spread(),
            "train/explained_variance": explained_variance(batch.value.ravel(), target),
            "train/learning_rate": lr,
            "train/clip_range": clip,
            "train/n_updates": int(self.optimizer.state["steps"][0]),
            "train/samples": samples * self.collective.size,
        }

    def _standardize(self, advantage: np.ndarray, groups: int) -> np.ndarray:
        """Over the whole round on all ranks, which is steadier than a rank's share of a batch."""
        moments = Moments(1)
        moments.merge(advantage[..., None], groups, self.collective)
        _, mean, variance = moments.table[:, 0].tolist()
        return (advantage - mean) / (variance**0.5 + 1e-8)

    def _minibatches(self, size: int, steps: int) -> Iterator[np.ndarray]:
        config = self._config
        share = config.minibatch // self.collective.size if config.minibatch else size
        rng = stream(self._seed, "shuffle", self.collective.rank, steps)
        for _ in range(config.epochs):
            order = rng.permutation(size)
            yield from (order[first : first + share] for first in range(0, size, share))
