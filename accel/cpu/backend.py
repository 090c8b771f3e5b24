"""The CPU backend. It compiles a graph into a program, whose blocks of rows its threads share out.

Threads inside BLAS or torch would synchronise at every layer, and stall there whenever an actor or
an environment was using one of their cores.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import threadpool_limits

from rollcast.accel.backend import SumTree
from rollcast.accel.cpu import scheduler
from rollcast.accel.cpu.program import CpuProgram
from rollcast.accel.graph.ir import Graph
from rollcast.runtime.machine import keep_freed_memory
from rollcast.runtime.ownership import may_change_process, undo_on_return

if TYPE_CHECKING:
    from rollcast.accel.pytorch.device import TorchDevice

_WORK_FOR_THREADS = 4_000_000
"""The operations in a program that repay moving its weights and gradients between cores."""
_WORK_TO_WAKE = 20_000_000
"""The operations in a burst that repay waking other threads."""
_WORK_BETWEEN_SIGNALS = 2_000_000_000
"""The operations after which Python gets a turn, to handle Ctrl-C."""


class CpuBackend:
    name = "cpu"

    def __init__(self, threads: int) -> None:
        if may_change_process():
            undo_on_return(threadpool_limits(1, "blas").restore_original_limits)
        keep_freed_memory()
        self.times: dict[str, float] = {}
        self._threads = threads
        self._board = np.zeros(scheduler.BOARD_BYTES + 128, np.uint8)
        self._board_address = (self._board.ctypes.data + 127) // 128 * 128
        self._helpers: dict[int, Future] = {}
        self._pool = ThreadPoolExecutor(threads)
        undo_on_return(self._pool.shutdown)

    def compile(self, graph: Graph, stop: str | None = None) -> CpuProgram:
        return CpuProgram(graph, self._threads, stop)

    def run(self, programs: Sequence[Any], first: int = 0) -> None:
        work = max(1, programs[-1].work) if programs else 1
        gains = work >= _WORK_FOR_THREADS and work * len(programs) >= _WORK_TO_WAKE
        threads = self._threads if gains else 1
        addresses = np.array([x.address_for(n) for n, x in enumerate(programs, first)], np.int64)
        stride = max(1, _WORK_BETWEEN_SIGNALS // work)
        for start in range(0, len(programs), stride):
            for thread in range(1, threads):
                if thread not in self._helpers or self._helpers[thread].done():
                    self._helpers[thread] = self._pool.submit(self._help, thread)
            burst = addresses[start : start + stride]
            if not scheduler.run_programs(burst, first + start, self._board_address, threads):
                break
        for program in set(programs):
            program.check()

    def rows_changed(self, array: np.ndarray, rows: np.ndarray) -> None:
        """Do nothing, because programs read the host's arrays."""

    def torch_device(self) -> "TorchDevice":
        from rollcast.accel.pytorch.device import TorchDevice  # it loads torch

        return TorchDevice(threads=self._threads)

    def sum_tree(self, size: int, fanout: int) -> SumTree:
        from rollcast.accel.cpu.sum_tree import CpuSumTree  # few agents need its kernels

        return CpuSumTree(size, fanout)

    def _help(self, thread: int) -> None:
        scheduler.help_out(self._board_address, thread, self._threads)
