"""What the agents' programs share: input arrays, gradient steps, and running a burst."""

import math
from typing import cast

import numpy as np

from rollcast.accel.cpu.backend import CpuBackend
from rollcast.accel.cpu.elementwise import f32
from rollcast.accel.cpu.programs.kernel import Block, Call, Copies, Kernel, Matrix
from rollcast.accel.cpu.programs.layers import gather
from rollcast.accel.cpu.programs.program import Split
from rollcast.accel.cpu.programs.steps import NOT_FINITE, add_gradient_step
from rollcast.agents.common.interface import DivergedError, Rank
from rollcast.agents.common.neural import NeuralConfig
from rollcast.agents.fused.synced_optimizer import SyncedOptimizer
from rollcast.agents.networks.features import FORBIDDEN


@Kernel
def _forbid(block: Block, scores: Matrix, allowed: Matrix, forbidden: float) -> None:
    for action in range(len(allowed)):
        for row in range(block.rows):
            scores[action, row] = scores[action, row] if allowed[action, row] else f32(forbidden)


class Update:
    """A base class for a program and the arrays that it reads, whose addresses never change.

    Batches take the arrays' rows as `order` lists them.
    """

    def __init__(self, rank: Rank, split: Split, rows: int, passes: int = 1) -> None:
        self.program = cast(CpuBackend, rank.backend).program()
        self.split = split
        self.order = np.tile(np.arange(rows), passes)
        self._collective = rank.collective
        self._rows = rows
        self._arrays: dict[str, np.ndarray] = {}

    def scratch(self, features: int) -> Copies:
        return self.program.scratch(features, self.split.block_rows)

    def gather(self, name: str, out: Copies) -> Call:
        """Return the call that reads a block of the named array, which has a column per feature."""
        if name not in self._arrays:
            self._arrays[name] = np.zeros((self._rows, out.copies.shape[1]), np.float32)
        return gather(self._arrays[name], self.order, out)

    def mask(self, scores: Copies) -> list[Call]:
        """Return the calls that do what `masked` does, in place, with the array `mask`."""
        allowed = self.scratch(scores.copies.shape[1])
        return [self.gather("mask", allowed), _forbid(scores, allowed, FORBIDDEN)]

    def fill(self, **arrays: np.ndarray | None) -> None:
        """Copy arrays to the first rows of those that the program reads."""
        for name, buffer in self._arrays.items():
            array = cast(np.ndarray, arrays[name]).reshape(-1, buffer.shape[1])
            buffer[: len(array)] = array

    def add_step(
        self, gradient: Copies, optimizer: SyncedOptimizer, period: int = 1, lr_name: str = "lr"
    ) -> None:
        average = self._collective.average if self._collective.size > 1 else None
        arrays = optimizer.parameters, optimizer.state
        add_gradient_step(self.program, gradient, *arrays, average, period, lr_name)

    def run(
        self,
        updates: int,
        earlier_updates: int,
        config: NeuralConfig,
        max_kl: float = math.inf,
        **numbers: float,
    ) -> dict[str, float]:
        """Run a burst, and return each metric's sum over its updates."""
        max_norm = config.max_grad_norm or math.inf
        epsilon = config.optimizer_epsilon
        self.program.set_numbers(max_norm=max_norm, max_kl=max_kl, epsilon=epsilon, **numbers)
        self.program.run(updates, earlier_updates)
        totals = self.program.take_totals()
        if self.program.halted[0] == NOT_FINITE:
            raise DivergedError
        return totals
