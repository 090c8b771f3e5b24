"""Normalisers of observations and rewards, and the running statistics behind them.

Statistics are merged in group order, so that every rank holds exactly the same ones.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from rollcast.agents.common.interface import Collective, NamedArrays, Rank
from rollcast.agents.common.returns import running_returns
from rollcast.agents.common.rollout import Rollout
from rollcast.agents.networks.features import Features

CLIP = 10.0
_EPSILON = 1e-8


class Moments:
    """The running count, mean and variance of D features, as the three rows of `table`."""

    def __init__(self, size: int) -> None:
        self.table = np.stack([np.zeros(size), np.zeros(size), np.ones(size)])

    def merge(self, samples: np.ndarray, groups: int, collective: Collective) -> None:
        """Add every rank's samples. This rank's are [T, B, D], from `groups` equal groups."""
        steps, envs, size = samples.shape
        by_group = samples.reshape(steps, groups, envs // groups, size).swapaxes(0, 1)
        rows = np.ascontiguousarray(by_group, np.float64).reshape(groups, -1, size)
        local = np.stack(
            [np.full((groups, size), rows.shape[1]), rows.mean(1), rows.var(1)], axis=1
        )
        # Group g is number g // ranks of rank g % ranks.
        all_groups = collective.gather(local).swapaxes(0, 1).reshape(-1, 3, size)
        count, mean, variance = np.concatenate([self.table[None], all_groups]).swapaxes(0, 1)
        total = count.sum(axis=0)
        new_mean = (count * mean).sum(axis=0) / total
        new_variance = (count * (variance + (mean - new_mean) ** 2)).sum(axis=0) / total
        self.table[:] = total, new_mean, new_variance


class Standardizer:
    """Centres, scales and clips vectors, by a snapshot of a `Moments` table."""

    def __init__(self, table: np.ndarray) -> None:
        self.mean = table[1].astype(np.float32)
        self.scale = (1 / np.sqrt(table[2] + _EPSILON)).astype(np.float32)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum((x - self.mean) * self.scale, -CLIP), CLIP)


class ImageCenterer:
    """Subtracts the mean image from images of bytes, and halves the result to fit in int8."""

    def __init__(self, table: np.ndarray) -> None:
        self.half = (table[1] // 2).astype(np.int8)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        centred = (images >> 1).view(np.int8)
        centred -= self.half.reshape(images.shape[1:])
        return centred


def normalizers_for(
    features: Features, tables: NamedArrays
) -> dict[int, ImageCenterer | Standardizer]:
    """Return the normaliser for each normalised input's index, given their statistics."""
    return {
        index: (ImageCenterer if features.encoders[index].is_image else Standardizer)(tables[name])
        for name, index in features.normalized_inputs.items()
    }


def normalized(
    inputs: list[np.ndarray], normalizers: Mapping[int, ImageCenterer | Standardizer]
) -> list[np.ndarray]:
    """Apply each normaliser to its input, in the list."""
    for index, normalize in normalizers.items():
        inputs[index] = normalize(inputs[index])
    return inputs


def return_deviation(table: np.ndarray) -> np.floating:
    """Return the standard deviation of the discounted return, from its `Moments` table."""
    return np.sqrt(table[2, 0] + _EPSILON)


def scaled_rewards(reward: np.ndarray, table: np.ndarray) -> np.ndarray:
    return (reward / return_deviation(table)).clip(-CLIP, CLIP).astype(np.float32)


class RewardScaler:
    """Divides rewards by the standard deviation of the discounted return."""

    def __init__(self, rank: Rank) -> None:
        self.moments = Moments(1)
        self._rank = rank
        self.returns = np.zeros(rank.envs)
        """Each environment's discounted return so far."""

    def __call__(self, rollouts: Sequence[Rollout], gamma: float) -> np.ndarray:
        """Update the statistics, and return the rollouts' scaled rewards as one [T, B] array."""
        returns = []
        for rollout in rollouts:
            columns = self._rank.columns(rollout)
            first = rollout.age[:-1] == 0
            returns.append(running_returns(rollout.reward, first, self.returns[columns], gamma))
            self.returns[columns] = returns[-1][-1]
        self.moments.merge(np.hstack(returns)[..., None], len(rollouts), self._rank.collective)
        reward = np.hstack([rollout.reward for rollout in rollouts])
        return scaled_rewards(reward, self.moments.table)
