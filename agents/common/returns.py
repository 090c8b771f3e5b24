"""Returns and advantages. Arrays are [T, B] by default, and no sum crosses an episode's end."""

import numpy as np


def discounted_sums(terms: np.ndarray, decay: np.ndarray) -> np.ndarray:
    """Return `sums`, where `sums[t] = terms[t] + decay[t] * sums[t + 1]`."""
    sums = terms.copy()
    for t in reversed(range(len(sums) - 1)):
        sums[t] += decay[t] * sums[t + 1]
    return sums


def gae(
    *,
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    gamma: float,
    lam: float,
) -> np.ndarray:
    """Return generalised advantage estimates (Schulman et al., 2016).

    `next_value[t]` is the value of what step t led to, not of the next episode's start. It counts
    after a truncation and not after a termination, and the sum stops at either.
    """
    td_error = reward - value + np.where(terminated, 0, gamma * next_value)
    decay = np.where(terminated | truncated, 0, gamma * lam).astype(td_error.dtype)
    return discounted_sums(td_error, decay)


def n_step_returns(
    *,
    reward: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    gamma: float,
    n: int,
) -> np.ndarray:
    """Return n-step bootstrapped returns, with fewer steps where an episode or the rollout ends."""
    one_step = reward + np.where(terminated, 0, gamma * next_value)
    returns = one_step.copy()
    ended = (terminated | truncated)[:-1]
    for _ in range(n - 1):
        returns[:-1] = np.where(ended, one_step[:-1], reward[:-1] + gamma * returns[1:])
    return returns


def importance_weight(log_ratio: np.ndarray) -> np.ndarray:
    """Return the current policy's probability over the behaviour policy's, capped at e.

    The cap keeps a single outlier from dominating a batch.
    """
    return np.exp(np.minimum(log_ratio, 1))


def running_returns(
    reward: np.ndarray, first: np.ndarray, before: np.ndarray, gamma: float
) -> np.ndarray:
    """Return the discounted sum of each episode's rewards so far, going on from `before` ([B])."""
    returns = np.empty(reward.shape)
    for t, decay in enumerate(np.where(first, 0, gamma)):
        before = reward[t] + decay * before
        returns[t] = before
    return returns


def explained_variance(prediction: np.ndarray, target: np.ndarray) -> float:
    variance = float(target.var())
    return 1 - float((target - prediction).var()) / variance if variance else float("nan")
