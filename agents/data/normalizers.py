"""The running statistics behind the normalisers.

Statistics are merged in group order, so that every rank holds exactly the same ones.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.agents.common.interface import Collective, Rank
from rollcast.agents.common.returns import running_returns
from rollcast.agents.common.rollout import Rollout

_LARGEST_RETURN = 10.0


class Moments:
    """The running count, mean and variance of D features, as the three rows of `table`."""

    def __init__(self, size: int) -> None:
        self.table = np.stack([np.zeros(size), np.zeros(size), np.ones(size)])

    def merge(self, samples: np.ndarray, groups: int, collective: Collective) -> None:
        """Add every rank's samples. This rank's are [T, B, D], from `groups` equal groups."""
        steps, envs, size = samples.shape
        by_group = samples.reshape(steps, groups, envs // groups, size).swapaxes(0, 1)
        rows = np.ascontiguousarray(by_group, np.float64).reshape(groups, -1, size)
        self.add(rows.shape[1], rows.mean(1), rows.var(1), collective)

    def merge_present(self, samples: np.ndarray, groups: int, collective: Collective) -> None:
        """Like `merge`, without the samples that are NaN."""
        local = np.zeros((3, groups, samples.shape[2]))
        for group, rows in enumerate(np.split(samples, groups, 1)):
            if len(kept := rows[~np.isnan(rows[..., 0])].astype(np.float64)):
                local[:, group] = np.broadcast_arrays(len(kept), kept.mean(0), kept.var(0))
        self.add(local[0], local[1], local[2], collective)

    def add(self, each: Any, means: np.ndarray, variances: np.ndarray, ranks: Collective) -> None:
        """Like `merge`, given the [groups, D] moments of groups that have `each` samples."""
        local = np.stack([np.full_like(means, each), means, variances], axis=1)
        # Group g is number g // ranks of rank g % ranks.
        all_groups = ranks.gather(local).swapaxes(0, 1).reshape(-1, *self.table.shape)
        count, mean, variance = np.concatenate([self.table[None], all_groups]).swapaxes(0, 1)
        if not (total := count.sum(axis=0)).any():
            return
        new_mean = (count * mean).sum(axis=0) / total
        new_variance = (count * (variance + (mean - new_mean) ** 2)).sum(axis=0) / total
        self.table[:] = total, new_mean, new_variance


def reward_scale(moments: np.ndarray, peak: np.ndarray) -> float:
    return float(max(np.sqrt(moments[2, 0]), peak[0] / _LARGEST_RETURN)) or 1.0


class RewardScaler:
    """Divides rewards by the standard deviation of the discounted return, or by more.

    No return is scaled beyond 10. A clip would do that too, and make unequal rewards equal.
    """

    def __init__(self, rank: Rank) -> None:
        self.moments = Moments(1)
        self.peak = np.zeros(1)
        """The largest absolute discounted return so far."""
        self._rank = rank
        self.returns = np.zeros(rank.envs)
        """Each environment's discounted return so far."""

    @property
    def scale(self) -> float:
        return reward_scale(self.moments.table, self.peak)

    def __call__(self, rollouts: Sequence[Rollout], gamma: float) -> np.ndarray:
        """Update the statistics, and return the rollouts' scaled rewards as one [T, B] array."""
        returns = []
        for rollout in rollouts:
            columns = self._rank.columns(rollout)
            first = rollout.age[:-1] == 0
            returns.append(running_returns(rollout.reward, first, self.returns[columns], gamma))
            self.returns[columns] = returns[-1][-1]
        joined = np.hstack(returns)
        collective = self._rank.collective
        self.moments.merge(joined[..., None], len(rollouts), collective)
        self.peak[:] = collective.gather(np.maximum(self.peak, abs(joined).max())).max()
        reward = np.hstack([rollout.reward for rollout in rollouts])
        return (reward / np.float64(self.scale)).astype(np.float32)
