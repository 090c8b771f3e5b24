"""What the programs of replay agents share: a burst of batches in, and their TD errors out."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from rollcast.accel.cpu.programs.kernel import Call, Copies
from rollcast.accel.cpu.programs.layers import scatter
from rollcast.accel.cpu.programs.program import split_rows
from rollcast.agents.common.interface import Rank
from rollcast.agents.fused.programs.update import Update
from rollcast.agents.learning.replay import Transitions

_LEAST_SHARD_ROWS = 32
_EFFICIENT_SHARD_ROWS = 64
_BURST_ROWS = 16_384
_BURST_FEATURES = 1 << 20


class ReplayUpdate(Update, ABC):
    """A base class for a program that takes up to `capacity` updates at once."""

    def __init__(self, agent: Any, rank: Rank, size: int) -> None:
        least = _EFFICIENT_SHARD_ROWS if size >= 2 * _EFFICIENT_SHARD_ROWS else _LEAST_SHARD_ROWS
        rows = min(_BURST_ROWS, _BURST_FEATURES // agent.features.vector_size)
        self.capacity = max(1, rows // size)
        super().__init__(rank, split_rows(size, least).without_blocks(), self.capacity * size)
        self.noise_shape: tuple[int, ...] = (0,)
        """The shape of the standard normal noise that one update takes."""
        self._agent = agent
        self._errors = np.zeros((size, 1), np.float32)
        self._transition = self.scratch(3)
        """The rewards, discounts and importance weights."""

    @abstractmethod
    def __call__(
        self, batches: Transitions, weight: np.ndarray, noise: np.ndarray, steps: int
    ) -> dict[str, tuple[float, int]]:
        """Learn from successive batches. Return each metric's sum, and how many updates have it."""

    @property
    def errors(self) -> np.ndarray:
        """The TD errors of the latest update."""
        return self._errors[:, 0]

    def _keep_errors(self, errors: Copies) -> Call:
        return scatter(errors, self._errors)

    def _fill_batches(
        self, batches: Transitions, weight: np.ndarray, **others: np.ndarray | None
    ) -> int:
        """Load successive batches, given as one. Return how many there are."""
        self.fill(
            inputs=batches.inputs[0],
            next_inputs=batches.next_inputs[0],
            action=batches.action,
            transition=np.stack([batches.reward, batches.discount, weight], axis=1),
            **others,
        )
        return len(weight) // self.split.batch_rows
