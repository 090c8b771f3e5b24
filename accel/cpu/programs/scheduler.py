"""The loop in which threads take a program's tasks, without Python or locks.

A task is one list of calls on one shard. A thread takes its own share of a phase's tasks first, so
that it meets the same data in each update, and then any that are left. It waits only for tasks
that another thread has begun, so a thread that gets no core holds nothing up between tasks.
After a burst the helper threads wait a little for another, since waking one is slow.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from rollcast.accel.cpu.compiler import OPTIONS, compiled

PHASE = np.dtype(
    [
        (name, np.int64)
        for name in (
            "first_list",
            "lists",
            "batch_rows",
            "epoch_rows",
            "shards",
            "shard_rows",
            "block_rows",
            "period",
        )
    ]
)
LINE = 16
"""The words in a row of the board. Each row has cache lines to itself."""
# The board's rows: how many phases may run; how many tasks are done; and, for each task, the last
# phase in which it was taken.
_ALLOWED = 0
DONE = 1
TAKEN = 2

_SPINS = 2_000  # about a microsecond
_YIELDS = 2_000
_SLEEP_MICROSECONDS = 100
_sched_yield = types.ExternalFunction("sched_yield", types.int32())
_usleep = types.ExternalFunction("usleep", types.int32(types.uint32))


def _cell(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    board = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(board.data, [builder.mul(values[1], values[1].type(LINE))])


@intrinsic
def _read(_: Any, board: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_cell(context, builder, signature, values), "acquire", 8)

    return types.int64(board, types.int64), generate


def _atomic(operation: str) -> Any:
    """Return an intrinsic that combines a cell with a value, and returns the cell's old value."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cell = _cell(context, builder, signature, values)
        return builder.atomic_rmw(operation, cell, values[2], "acq_rel")

    def change(_: Any, board: Any, row: Any, value: Any) -> Any:
        return types.int64(board, types.int64, types.int64), generate

    return intrinsic(change)


_add = _atomic("add")
_raise_to = _atomic("max")


@intrinsic
def _call(_: Any, address: Any, block: Any, words: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, block, words = values
        in_memory = cgutils.alloca_once_value(builder, block)
        kind = ir.FunctionType(ir.VoidType(), [in_memory.type, in_memory.type])
        function = builder.inttoptr(address, kind.as_pointer())
        builder.call(function, [in_memory, builder.inttoptr(words, in_memory.type)])

    return types.void(address, block, words), generate


@njit(inline="always", **OPTIONS)
def _wait_for_tasks(board: Any, done: int) -> None:
    tries = 0
    while _read(board, DONE) < done:
        tries += 1
        if tries > _SPINS + _YIELDS:
            _usleep(_SLEEP_MICROSECONDS)
        elif tries > _SPINS:
            _sched_yield()


@njit(inline="always", **OPTIONS)
def _is_allowed_soon(board: Any, latest: Any, phase: int) -> bool:
    """Wait a little for a phase to be allowed, unless another board has taken the threads over."""
    for tries in range(_SPINS + _YIELDS):
        if _read(board, _ALLOWED) > phase:
            return True
        if _read(latest, 0) != np.int64(board.ctypes.data):
            break
        if tries > _SPINS:
            _sched_yield()
    return False


@njit(inline="always", **OPTIONS)
def _run_task(phase: Any, calls: Any, thread: int, shard: int, update: int) -> None:
    """Make the calls on each of a shard's blocks. A shard with no rows has one empty block."""
    batches = -(-phase.epoch_rows // phase.batch_rows)
    earlier = update % batches * phase.batch_rows
    batch_rows = min(phase.batch_rows, phase.epoch_rows - earlier)
    earlier += update // batches * phase.epoch_rows
    start = min(shard * phase.shard_rows, batch_rows)
    stop = min(start + phase.shard_rows, batch_rows)
    for first in range(start, max(stop, start + 1), phase.block_rows):
        rows = min(phase.block_rows, stop - first)
        continues = np.int64(first > start)
        block = (thread, shard, update, batch_rows, first, earlier + first, rows, continues)
        for index in range(len(calls)):
            _call(calls[index, 0], block, calls[index, 1])


_TABLE = types.int64[:, ::1]
_WORDS = types.int64[::1]


@compiled(
    types.void(
        _TABLE, _TABLE, from_dtype(PHASE)[::1], _WORDS, _TABLE, _WORDS, _WORDS, *[types.int64] * 6
    )
)
def run_phases(
    board: np.ndarray,
    latest: np.ndarray,
    phases: np.ndarray,
    list_edges: np.ndarray,
    calls: np.ndarray,
    halted: np.ndarray,
    awake: np.ndarray,
    updates: int,
    earlier_updates: int,
    thread: int,
    done: int,
    start: int,
    stop: int,
) -> None:
    """Work on the phases from `start` to `stop`, counted over successive bursts of `updates`.

    `done` counts the tasks before `start`. Thread 0 allows these phases to run, and the others
    wait for that while `latest` holds this board's address. Each clears its flag in `awake` as it
    leaves. Once a kernel has set `halted[0]`, tasks do nothing.
    """
    threads = len(awake)
    if thread == 0:
        _raise_to(board, _ALLOWED, stop)
    for number in range(start, stop):
        if not _is_allowed_soon(board, latest, number):
            break
        update = number // len(phases) % updates
        phase = phases[number % len(phases)]
        if (earlier_updates + update + 1) % phase.period:
            continue
        tasks = phase.lists * phase.shards
        own_first = tasks * thread // threads
        own = tasks * (thread + 1) // threads - own_first
        finished = 0
        for turn in range(tasks):
            # Others' tasks are taken from the far end, which their owners reach last.
            task = own_first + turn if turn < own else (own_first + own - 1 - turn) % tasks
            row = TAKEN + task
            if _read(board, row) <= number and _raise_to(board, row, number + 1) <= number:
                if not halted[0]:
                    index = phase.first_list + task // phase.shards
                    own_calls = calls[list_edges[index] : list_edges[index + 1]]
                    _run_task(phase, own_calls, thread, task % phase.shards, update)
                finished += 1
        if finished:
            _add(board, DONE, finished)
        done += tasks
        _wait_for_tasks(board, done)
    awake[thread] = 0
