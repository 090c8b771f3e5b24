"""A program: the phases of one update, which it repeats for a burst of updates.

A phase splits a batch into shards, and runs lists of calls on each. The shards depend only on the
sizes, and their sums are added in a fixed order, so the number of threads changes no result.
"""

import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np

from rollcast.accel.cpu.programs import scheduler
from rollcast.accel.cpu.programs.kernel import Call, Copies

LINE_FLOATS = 16
"""The floats in a cache line, and in the widest vector."""
_MAX_BLOCK_ROWS = 128
_MAX_SHARDS = 8
_WORK_FOR_THREADS = 4_000_000
"""The multiplications in a burst that repay waking other threads."""
_WORK_BETWEEN_SIGNALS = 2_000_000_000
"""The multiplications after which Python gets a turn, to handle Ctrl-C."""
_LATEST_BOARD = np.zeros((1, scheduler.LINE), np.int64)
"""The address of the only board whose threads may stay awake between bursts."""


class Split(NamedTuple):
    """How each update's batch is cut into shards, and each shard into blocks that fit the cache."""

    batch_rows: int
    epoch_rows: int
    """The rows that successive batches divide. The last batch of an epoch may be short."""
    shards: int
    shard_rows: int
    block_rows: int

    def without_blocks(self) -> "Split":
        """Return the split with each shard as one block."""
        return self._replace(block_rows=self.shard_rows)


def split_rows(batch_rows: int, least_shard_rows: int, epoch_rows: int = 0) -> Split:
    """Return a split into equal shards, whose number is a power of two unless rows run out."""
    shards = 1
    while shards < _MAX_SHARDS and batch_rows >= 2 * shards * least_shard_rows:
        shards *= 2
    shard_rows = round_up(math.ceil(batch_rows / shards), LINE_FLOATS)
    shards = math.ceil(batch_rows / shard_rows)
    block_rows = min(shard_rows, _MAX_BLOCK_ROWS)
    return Split(batch_rows, epoch_rows or batch_rows, shards, shard_rows, block_rows)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def aligned_zeros(*shape: int) -> np.ndarray:
    """Return float32 zeros that start on a cache line."""
    size = math.prod(shape)
    padded = np.zeros(size + LINE_FLOATS, np.float32)
    start = -padded.ctypes.data // 4 % LINE_FLOATS
    return padded[start : start + size].reshape(shape)


class Program:
    """Build it with `add_phase` and `add_host_step`, and then `run` it any number of times."""

    def __init__(self, pool: Executor, threads: int) -> None:
        self._pool = pool
        self._threads = threads
        self._phases = np.zeros(0, scheduler.PHASE)
        self._list_edges = np.zeros(1, np.int64)
        self._table = np.zeros((0, 2), np.int64)
        self._calls: list[Call] = []
        self._host_steps: list[tuple[int, int, Callable[[int], None]]] = []
        self._most_tasks = 1
        self._common_period = 1
        self._board: _Board | None = None
        self._numbers: dict[str, np.ndarray] = {}
        self._totals: list[tuple[tuple[str, ...], np.ndarray]] = []
        self.halted = np.zeros(1, np.int64)
        """A kernel that ends the burst writes its reason here."""
        self.work = 0
        """About how many multiplications an update takes. Whatever adds calls adds to this."""

    def scratch(self, rows: int, columns: int, shards: int = 0) -> Copies:
        """Return a matrix for each thread or, if their number is given, for each shard.

        It is padded so that whole vectors and squares can be read. Its rows are an odd number of
        cache lines long, so that they spread over the cache's sets.
        """
        lines = math.ceil(columns / LINE_FLOATS) | 1
        copies = aligned_zeros(shards or self._threads, rows + LINE_FLOATS, lines * LINE_FLOATS)
        return Copies(copies[:, :rows], per_shard=shards > 0)

    def partial_sums(self, split: Split, size: int) -> Copies:
        """Return a vector for each shard."""
        return Copies(aligned_zeros(split.shards, round_up(size, LINE_FLOATS)), per_shard=True)

    def number(self, name: str) -> np.ndarray:
        """Return an argument that takes its value from `set_numbers`."""
        return self._numbers.setdefault(name, np.zeros(()))

    def set_numbers(self, **values: float) -> None:
        for name, number in self._numbers.items():
            number[...] = values[name]

    def totals(self, split: Split, *names: str) -> Copies:
        """Return a float64 vector for each shard, in which kernels add up these metrics."""
        totals = np.zeros((split.shards, round_up(len(names), LINE_FLOATS)))
        self._totals.append((names, totals))
        return Copies(totals, per_shard=True)

    def take_totals(self) -> dict[str, float]:
        """Return each metric's sum since the last call."""
        sums: dict[str, float] = {}
        for names, totals in self._totals:
            for name, total in zip(names, totals.sum(axis=0).tolist(), strict=False):
                sums[name] = sums.get(name, 0.0) + total
            totals[:] = 0
        return sums

    def add_phase(self, split: Split, *lists: Sequence[Call], period: int = 1) -> None:
        """Add independent lists of calls, for the updates whose count is a multiple of `period`."""
        phase = (len(self._list_edges) - 1, len(lists), *split, period)
        self._phases = np.append(self._phases, np.array(phase, scheduler.PHASE))
        for calls in lists:
            self._calls += calls
            self._list_edges = np.append(self._list_edges, len(self._calls))
        self._table = np.array([(x.address, x.words.ctypes.data) for x in self._calls], np.int64)
        self._most_tasks = max(self._most_tasks, len(lists) * split.shards)
        self._common_period = math.lcm(self._common_period, period)
        self._board = None

    def add_host_step(self, step: Callable[[int], None], period: int = 1) -> None:
        """Add a Python function of the update's number, which runs while the threads wait."""
        self._host_steps.append((len(self._phases), period, step))

    def run(self, updates: int, earlier_updates: int = 0) -> None:
        """Run a burst, until a kernel halts it. Periods count from `earlier_updates`."""
        self.halted[:] = 0
        board = self._board_for(updates, earlier_updates % self._common_period)
        phases = len(self._phases)
        first = board.reached

        def advance(stop: int) -> bool:
            board.advance(first + stop)
            return not self.halted[0]

        stride = 1 if self._host_steps else max(1, _WORK_BETWEEN_SIGNALS // max(1, self.work))
        self._board = None  # a burst that ends early leaves its board in mid-count
        for update in range(0, updates, stride):
            for phase, period, step in self._host_steps:
                if (earlier_updates + update + 1) % period == 0:
                    if not advance(update * phases + phase):
                        return
                    step(update)
            if not advance(min(update + stride, updates) * phases):
                return
        self._board = board

    def _board_for(self, *burst: int) -> "_Board":
        """Return the last burst's board if this one is like it, since its threads may be awake."""
        if self._board and self._board.burst == burst:
            return self._board
        is_large = burst[0] * self.work >= _WORK_FOR_THREADS
        threads = min(self._threads, self._most_tasks) if is_large else 1
        tables = self._phases, self._list_edges, self._table, self.halted
        return _Board(self._pool, threads, self._most_tasks, tables, burst)


class _Board:
    """Where threads share out the tasks of like bursts. One that wakes late finds them taken."""

    def __init__(
        self,
        pool: Executor,
        threads: int,
        tasks: int,
        tables: tuple[np.ndarray, ...],
        burst: tuple[int, ...],
    ) -> None:
        """`burst` is the number of updates, and that of the earlier ones."""
        self.burst = burst
        self.reached = 0
        """How many phases have run."""
        self._pool = pool
        self._cells = np.zeros((scheduler.TAKEN + tasks, scheduler.LINE), np.int64)
        self._address = self._cells.ctypes.data
        self._awake = np.zeros(threads, np.int64)
        arrays = self._cells, _LATEST_BOARD, *tables, self._awake
        self._run = partial(scheduler.run_phases, *arrays, *burst)

    def advance(self, stop: int) -> None:
        """Run the phases up to `stop`, and wake any helper thread that has stopped waiting."""
        done = self._cells.item(scheduler.DONE, 0)
        for thread in range(1, len(self._awake)):
            _LATEST_BOARD[0, 0] = self._address
            if not self._awake[thread]:
                self._awake[thread] = 1
                self._pool.submit(self._run, thread, done, self.reached, sys.maxsize)
        self._run(0, done, self.reached, stop)
        self.reached = stop
