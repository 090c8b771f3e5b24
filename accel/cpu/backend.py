"""The CPU backend. Its threads each take a share of a batch through the whole network.

They then meet twice an update. Threads inside BLAS or torch would meet at every layer, and stall
there whenever an actor or an environment had borrowed one's core.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from rollcast.accel.backend import Arrays, Model, Optimizer, OptimizerKind, SumTree
from rollcast.accel.cpu.model import CpuModel
from rollcast.accel.cpu.optimizers import Adam, RmsProp
from rollcast.accel.network import Network
from rollcast.runtime.machine import keep_freed_memory


class CpuBackend:
    def __init__(self, threads: int) -> None:
        threadpool_limits(1, "blas")
        keep_freed_memory()
        self.times: dict[str, float] = {}
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads)

    def model(self, network: Network, parameters: np.ndarray) -> Model:
        model = CpuModel(network, parameters)
        return model if self._threads == 1 else _SharedOut(model, self._pool, self._threads)

    def optimizer(self, kind: OptimizerKind, parameters: np.ndarray) -> Optimizer:
        return Adam(parameters) if kind == "adam" else RmsProp(parameters)

    def sum_tree(self, size: int, fanout: int) -> SumTree:
        from rollcast.accel.cpu.sum_tree import CpuSumTree  # so that others load no more kernels

        return CpuSumTree(size, fanout)

    def blend(self, target: np.ndarray, source: np.ndarray, share: float) -> None:
        if share == 1:
            target[:] = source
        else:
            target += share * (source - target)

    def push(self, *arrays: np.ndarray) -> None:
        """The CPU works on the arrays themselves."""

    pull = push


class _SharedOut:
    def __init__(self, model: CpuModel, pool: ThreadPoolExecutor, threads: int) -> None:
        self._model = model
        self._pool = pool
        self._threads = threads

    def infer(self, inputs: Arrays) -> Arrays:
        return _gather(list(self._pool.map(self._model.infer, self._share(inputs))))

    def forward(self, inputs: Arrays) -> tuple[Arrays, Any]:
        outputs, tapes = zip(*self._pool.map(self._model.forward, self._share(inputs)), strict=True)
        return _gather(outputs), (tapes, min(map(len, inputs)))

    def backward(
        self, tape: Any, d_outputs: Arrays, *, to_inputs: bool = False
    ) -> tuple[np.ndarray, Sequence[np.ndarray | None]]:
        def back(share_tape: Any, d_share: Arrays) -> Any:
            return self._model.backward(share_tape, d_share, to_inputs=to_inputs)

        tapes, sequences = tape
        results = self._pool.map(back, tapes, self._share(d_outputs, sequences))
        gradients, d_inputs = zip(*results, strict=True)
        total = gradients[0]
        for gradient in gradients[1:]:
            total += gradient
        return total, _gather(d_inputs)

    def _share(self, arrays: Arrays, sequences: int = 0) -> list[Arrays]:
        """Cut only between sequences, which are single rows unless the network has a core."""
        sequences = sequences or min(map(len, arrays))
        shares = min(self._threads, sequences)
        edges = [sequences * share // shares for share in range(shares + 1)]
        return [
            [x[first * len(x) // sequences : last * len(x) // sequences] for x in arrays]
            for first, last in pairwise(edges)
        ]


def _gather(shares: Sequence[Sequence[Any]]) -> list[Any]:
    columns = zip(*shares, strict=True)
    return [None if parts[0] is None else np.concatenate(parts) for parts in columns]
