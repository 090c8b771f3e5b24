"""The CPU backend. With several threads, each runs a shard of the batch through the whole network.

The threads then synchronise only twice in an update. Threads inside BLAS or torch would do so at
every layer, and stall there whenever an actor or an environment was using one of their cores.
A small dense network's shards are too short for Python to hand out, so it runs as `programs/`.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import threadpool_limits

from rollcast.accel.backend import EPSILON, Arrays, Model, Optimizer, OptimizerKind, SumTree
from rollcast.accel.cpu.dense import LARGE_STACK
from rollcast.accel.cpu.model import CpuModel
from rollcast.accel.cpu.optimizers import Adam, RmsProp
from rollcast.accel.network import Network
from rollcast.runtime.machine import keep_freed_memory
from rollcast.runtime.ownership import undo_on_return

if TYPE_CHECKING:
    from rollcast.accel.cpu.programs.model import TapedForward
    from rollcast.accel.cpu.programs.program import Program
    from rollcast.accel.pytorch.device import TorchDevice

_ROWS_FOR_PROGRAM = 64
_WORK_FOR_THREADED_INFERENCE = 20_000_000
"""The multiplications that repay handing a batch to Python's threads."""


class CpuBackend:
    learns_in_torch = False

    def __init__(self, threads: int) -> None:
        undo_on_return(threadpool_limits(1, "blas").restore_original_limits)
        keep_freed_memory()
        self.times: dict[str, float] = {}
        self._threads = threads
        self._pool = ThreadPoolExecutor(2 * threads)  # half may be awaiting a burst
        undo_on_return(self._pool.shutdown)

    def model(self, network: Network, parameters: np.ndarray) -> Model:
        model = CpuModel(network, parameters)
        threaded = model if self._threads == 1 else _ThreadedModel(model, self._pool, self._threads)
        if network.is_plain and network.size < LARGE_STACK:
            return _PlainModel(model, threaded, self.program, network, parameters)
        return threaded

    def torch_device(self) -> "TorchDevice":
        from rollcast.accel.pytorch.device import TorchDevice  # it loads torch

        return TorchDevice(kernels=self, threads=self._threads)

    def optimizer(
        self, kind: OptimizerKind, parameters: np.ndarray, epsilon: float = EPSILON
    ) -> Optimizer:
        return (Adam if kind == "adam" else RmsProp)(parameters, epsilon)

    def program(self) -> "Program":
        """Return an empty program that runs on this backend's threads."""
        from rollcast.accel.cpu.programs.program import Program  # actors need no scheduler

        return Program(self._pool, self._threads)

    def sum_tree(self, size: int, fanout: int) -> SumTree:
        from rollcast.accel.cpu.sum_tree import CpuSumTree  # few agents need its kernels

        return CpuSumTree(size, fanout)

    def soft_update(self, target: np.ndarray, source: np.ndarray, tau: float) -> None:
        if tau == 1:
            target[:] = source
        else:
            target += tau * (source - target)

    def push(self, *arrays: np.ndarray) -> None:
        """Do nothing, because the CPU works on the host's arrays."""

    pull = push


class _PlainModel:
    """Uses threads only for a large batch, and in ways that give the same result on any number."""

    def __init__(
        self,
        model: CpuModel,
        threaded: Model,
        new_program: Callable[[], "Program"],
        network: Network,
        parameters: np.ndarray,
    ) -> None:
        self._model = model
        self._threaded = threaded
        self._parts = new_program, network, parameters
        self._size = network.size

    @cached_property
    def _taped_forward(self) -> "TapedForward":
        from rollcast.accel.cpu.programs.model import TapedForward

        return TapedForward(*self._parts)

    def infer(self, inputs: Arrays) -> Arrays:
        is_large = len(inputs[0]) * self._size >= _WORK_FOR_THREADED_INFERENCE
        return (self._threaded if is_large else self._model).infer(inputs)

    def forward(self, inputs: Arrays) -> tuple[Arrays, Any]:
        if len(inputs[0]) >= _ROWS_FOR_PROGRAM:
            return self._taped_forward(inputs)
        return self._model.forward(inputs)

    def backward(
        self, tape: Any, d_outputs: Arrays, *, to_inputs: bool = False
    ) -> tuple[np.ndarray, Sequence[np.ndarray | None]]:
        if len(d_outputs[0]) >= _ROWS_FOR_PROGRAM:
            return tape.backward(d_outputs, to_inputs)
        return self._model.backward(tape, d_outputs, to_inputs=to_inputs)


class _ThreadedModel:
    """Splits each batch among a pool of threads, and sums their gradients."""

    def __init__(self, model: CpuModel, pool: ThreadPoolExecutor, threads: int) -> None:
        self._model = model
        self._pool = pool
        self._threads = threads

    def infer(self, inputs: Arrays) -> Arrays:
        return _concatenate(list(self._pool.map(self._model.infer, self._split(inputs))))

    def forward(self, inputs: Arrays) -> tuple[Arrays, Any]:
        outputs, tapes = zip(*self._pool.map(self._model.forward, self._split(inputs)), strict=True)
        return _concatenate(outputs), (tapes, min(map(len, inputs)))

    def backward(
        self, tape: Any, d_outputs: Arrays, *, to_inputs: bool = False
    ) -> tuple[np.ndarray, Sequence[np.ndarray | None]]:
        def shard_backward(shard_tape: Any, d_shard: Arrays) -> Any:
            return self._model.backward(shard_tape, d_shard, to_inputs=to_inputs)

        tapes, sequences = tape
        results = self._pool.map(shard_backward, tapes, self._split(d_outputs, sequences))
        gradients, d_inputs = zip(*results, strict=True)
        total = gradients[0]
        for gradient in gradients[1:]:
            total += gradient
        return total, _concatenate(d_inputs)

    def _split(self, arrays: Arrays, sequences: int = 0) -> list[Arrays]:
        """Return a shard for each thread. Recurrent sequences are never cut."""
        sequences = sequences or min(map(len, arrays))
        shards = min(self._threads, sequences)
        edges = [sequences * shard // shards for shard in range(shards + 1)]
        return [
            [x[first * len(x) // sequences : last * len(x) // sequences] for x in arrays]
            for first, last in pairwise(edges)
        ]


def _concatenate(shards: Sequence[Sequence[Any]]) -> list[Any]:
    columns = zip(*shards, strict=True)
    return [None if parts[0] is None else np.concatenate(parts) for parts in columns]
