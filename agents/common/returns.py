"""Returns and advantages, of torch tensors or NumPy arrays.

Inputs and results are [T, B], and no sum crosses an episode's end. `next_value[t]` is the value of
what step t led to, not of the next episode's start. It counts after a truncation and not after a
termination.
"""

import math
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")


def discounted_sums(terms: Array, decay: Array) -> Array:
    """Return `sums`, where `sums[t] = terms[t] + decay[t] * sums[t + 1]`.

    Each pass doubles the steps that a sum covers, so a GPU is given few, large operations.
    """
    sums = terms * 1
    decay = decay * 1
    covered = 1
    while covered < len(sums):
        sums[:-covered] += decay[:-covered] * sums[covered:]
        decay[:-covered] = decay[:-covered] * decay[covered:]
        covered *= 2
    return sums


def gae(
    *,
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    truncated: Array,
    gamma: float,
    lam: float,
) -> Array:
    """Return generalised advantage estimates (Schulman et al., 2016)."""
    td_error = reward - value + _where(terminated, 0, gamma * next_value)
    return discounted_sums(td_error, gamma * lam * _continues(terminated | truncated, td_error))


def vtrace(
    *,
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    truncated: Array,
    log_ratio: Array,
    gamma: float,
    max_rho: float = 1.0,
    max_c: float = 1.0,
) -> tuple[Array, Array]:
    """Return V-trace's value targets and its advantages (Espeholt et al., 2018).

    `log_ratio` is the learner's log-probability of each action minus the behaviour policy's.
    """
    rho = importance_weight(log_ratio, max_rho)
    c = importance_weight(log_ratio, max_c)
    td_error = reward - value + _where(terminated, 0, gamma * next_value)
    discount = gamma * _continues(terminated | truncated, td_error)
    correction = discounted_sums(rho * td_error, discount * c)
    advantage = td_error * 1
    advantage[:-1] += discount[:-1] * correction[1:]
    return value + correction, rho * advantage


def n_step(
    *, reward: Array, next_value: Array, terminated: Array, truncated: Array, gamma: float, n: int
) -> Array:
    """Return n-step bootstrapped returns, with fewer steps where an episode or the rollout ends."""
    one_step = reward + _where(terminated, 0, gamma * next_value)
    returns = one_step * 1
    ended = (terminated | truncated)[:-1]
    for _ in range(n - 1):
        returns[:-1] = _where(ended, one_step[:-1], reward[:-1] + gamma * returns[1:])
    return returns


def importance_weight(log_ratio: Array, cap: float = math.e) -> Array:
    """Return the current policy's probability over the behaviour policy's.

    The cap keeps a single outlier from dominating a batch.
    """
    capped = log_ratio.clip(max=math.log(cap))
    return np.exp(capped) if isinstance(capped, np.ndarray) else capped.exp()


def running_returns(
    reward: np.ndarray, first: np.ndarray, before: np.ndarray, gamma: float
) -> np.ndarray:
    """Return the discounted sum of each episode's rewards so far, going on from `before` ([B])."""
    decay = np.where(first, 0, gamma)
    terms = reward.astype(np.float64)
    terms[0] += decay[0] * before
    return discounted_sums(terms[::-1], decay[::-1])[::-1]


def _where(condition: Any, chosen: Any, other: Any) -> Any:
    if isinstance(other, np.ndarray):
        return np.where(condition, chosen, other)
    return other.where(~condition, chosen)


def _continues(ended: Any, like: Any) -> Any:
    """Return 1 where an episode goes on and 0 where it ended, in the type of `like`."""
    return (~ended).astype(like.dtype) if isinstance(like, np.ndarray) else (~ended).to(like.dtype)
