"""Divides a round into minibatches. A row's number is `step * envs + env`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from rollcast.agents.common.interface import Rank
from rollcast.runtime.seeding import stream

if TYPE_CHECKING:
    from rollcast.agents.common.settings import OnPolicyConfig


def minibatch_rows(
    config: OnPolicyConfig, rank: Rank, unroll: int, envs: int, steps: int
) -> Iterator[np.ndarray]:
    """Yield each minibatch's row numbers. For a recurrent network they are whole sequences."""
    collective = rank.collective
    size = config.minibatch // collective.size if config.minibatch else unroll * envs
    rng = stream(rank.seed, "shuffle", collective.rank, steps)
    if config.recurrent:
        size = size // unroll * unroll
    orders = np.tile(np.arange(envs if config.recurrent else unroll * envs), (config.epochs, 1))
    for shuffled in rng.permuted(orders, axis=1, out=orders):
        order = sequence_rows(shuffled, unroll, envs) if config.recurrent else shuffled
        yield from (order[first : first + size] for first in range(0, len(order), size))


def sequence_rows(chosen: np.ndarray, length: int, envs: int) -> np.ndarray:
    """Return the row numbers of the chosen environments, one environment after another."""
    return (chosen[:, None] + envs * np.arange(length)).ravel()
