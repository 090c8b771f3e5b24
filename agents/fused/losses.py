"""The actor-critic losses, with their gradients written out."""

from typing import NamedTuple

import numpy as np


class Loss(NamedTuple):
    """A loss's terms, and its gradients for the log-probabilities, entropies and values."""

    metrics: dict[str, float]
    d_log_prob: np.ndarray
    d_entropy: float
    d_value: np.ndarray


def with_value_and_entropy(
    policy_loss: float,
    d_log_prob: np.ndarray,
    entropy: np.ndarray,
    error: np.ndarray,
    value_coef: float,
    entropy_coef: float,
) -> Loss:
    """Add the value loss (the mean squared `error`) and the entropy bonus to a policy loss."""
    n = len(error)
    value_loss = float(error @ error) / n
    entropy_loss = -float(entropy.sum()) / n
    metrics = {
        "train/loss": policy_loss + value_coef * value_loss + entropy_coef * entropy_loss,
        "train/policy_gradient_loss": policy_loss,
        "train/value_loss": value_loss,
        "train/entropy_loss": entropy_loss,
    }
    return Loss(metrics, d_log_prob, -entropy_coef / n, error * (2 * value_coef / n))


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
    """Return the loss of the clipped surrogate objective. Arrays are [N]."""
    n = len(log_prob)
    log_ratio = log_prob - old_log_prob
    ratio = np.exp(log_ratio)
    clipped = np.minimum(np.maximum(ratio, 1 - clip), 1 + clip)
    gain = ratio * advantage
    clipped_gain = clipped * advantage

    policy_loss = -float(np.minimum(gain, clipped_gain).sum()) / n
    d_log_prob = gain * (gain <= clipped_gain) * (-1 / n)
    loss = with_value_and_entropy(
        policy_loss, d_log_prob, entropy, value - target, value_coef, entropy_coef
    )
    loss.metrics["train/approx_kl"] = float((ratio - 1 - log_ratio).sum()) / n
    loss.metrics["train/clip_fraction"] = int(np.count_nonzero(clipped != ratio)) / n
    return loss


def a2c_loss(
    log_prob: np.ndarray,
    entropy: np.ndarray,
    value: np.ndarray,
    *,
    advantage: np.ndarray,
    target: np.ndarray,
    value_coef: float,
    entropy_coef: float,
) -> Loss:
    """Return the policy-gradient loss, with a learned baseline. Arrays are [N]."""
    d_log_prob = -advantage / len(advantage)
    policy_loss = float(d_log_prob @ log_prob)
    return with_value_and_entropy(
        policy_loss, d_log_prob, entropy, value - target, value_coef, entropy_coef
    )
