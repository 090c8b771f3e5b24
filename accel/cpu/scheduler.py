"""The loops in which threads take a program's tasks, without Python or locks.

A task is one strand's calls on one block. A thread takes its own share of a phase's tasks first, so
that it meets the same data in each update, and then any that are left. Thread 0 waits only for
tasks that another has begun, so a thread that gets no core holds nothing up between tasks. After a
burst the helpers wait a little for another, since waking one is slow.

The tables are of 64-bit words, and point to each other by address:

    program  its first phase, the end of its phases, its slots, their number, its two stop flags
    slots    for each array: its address in this update, that in update 0, the step between updates
    phase    its first task, its number of tasks, whether threads share them
    task     its first call, the end of its calls, its block
    call     the function, its number of arguments, and for each: slot, offset, and the steps by
             block and by thread
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rollcast.runtime.installation.jit import njit

MOST_TASKS = 2048
MOST_ARGUMENTS = 256
_WORD = 8
_LINE = 128
# The board's rows, each with cache lines to itself: the phase on offer and its number, how many
# tasks are done, whether a burst is under way, and for each task twice the last phase that took
# it, plus one if its owner did.
_OFFER = 0
_DONE = _LINE
_RUNNING = 2 * _LINE
_TAKEN = 3 * _LINE
BOARD_BYTES = _TAKEN + MOST_TASKS * _LINE

_SPINS = 2_000  # about a microsecond
_YIELDS = 2_000
_SLEEP_MICROSECONDS = 100
_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "_nrt": False, "error_model": "numpy"}

_sched_yield = types.ExternalFunction("sched_yield", types.int32())
_usleep = types.ExternalFunction("usleep", types.int32(types.uint32))
_I64 = ir.IntType(64)


def _on_word(generate: Any) -> Any:
    """Return an intrinsic of an address and a value, which gives a word."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = generate(builder, builder.inttoptr(values[0], _I64.as_pointer()), values[1])
        return result if result.type == _I64 else values[1]

    def typed(_: Any, address: Any, value: Any) -> Any:
        return types.int64(types.int64, types.int64), emit

    return intrinsic(typed)


def _call_with(builder: Any, function: Any, address: Any) -> Any:
    kind = ir.FunctionType(ir.VoidType(), [_I64])
    return builder.call(builder.bitcast(function, kind.as_pointer()), [address])


_get = _on_word(lambda builder, at, index: builder.load(builder.gep(at, [index])))
_put = _on_word(lambda builder, at, value: builder.store(value, at))
_read = _on_word(lambda builder, at, n: builder.load_atomic(builder.gep(at, [n]), "acquire", 8))
_write = _on_word(lambda builder, at, value: builder.store_atomic(value, at, "release", 8))
_add = _on_word(lambda builder, at, value: builder.atomic_rmw("add", at, value, "acq_rel"))
_raise_to = _on_word(lambda builder, at, value: builder.atomic_rmw("max", at, value, "acq_rel"))
_flag = _on_word(
    lambda builder, at, _: builder.zext(
        builder.load(builder.bitcast(at, ir.IntType(8).as_pointer())), _I64
    )
)
_call = _on_word(_call_with)
_stack = _on_word(
    lambda builder, *_: builder.ptrtoint(cgutils.alloca_once(builder, _I64, MOST_ARGUMENTS), _I64)
)


@njit("void(i8, i8, i8)", **_OPTIONS)
def _run_task(task: int, slots: int, thread: int) -> None:
    arguments = _stack(0, 0)
    call = _get(task, 0)
    block = _get(task, 2)
    while call < _get(task, 1):
        function = _get(call, 0)
        count = _get(call, 1)
        call += 2 * _WORD
        for number in range(count):
            address = _get(slots, 3 * _get(call, 0)) + _get(call, 1)
            address += block * _get(call, 2) + thread * _get(call, 3)
            _put(arguments + number * _WORD, address)
            call += 4 * _WORD
        _call(function, arguments)


@njit("void(i8, i8, i8, i8, i8, i8, i8)", **_OPTIONS)
def _take_tasks(
    board: int, number: int, tasks: int, count: int, slots: int, thread: int, threads: int
) -> None:
    finished = 0
    for turn in range(threads):
        owner = (thread + turn) % threads
        first = count * owner // threads
        end = count * (owner + 1) // threads
        for index in range(end - first):
            # Others' tasks are taken from the far end, which their owners reach last.
            task = end - 1 - index if turn else first + index
            taken = board + _TAKEN + task * _LINE
            mark = _read(taken, 0)
            if mark < 2 * number:
                mark = _raise_to(taken, 2 * number + (turn == 0))
            if mark < 2 * number:
                _run_task(tasks + 3 * _WORD * task, slots, thread)
                finished += 1
            elif turn == 0 or mark > 2 * number:
                break  # the two ends have met, and each further look would be a cache miss
    if finished:
        _add(board + _DONE, finished)


@njit("void(i8)", **_OPTIONS)
def _pause(tries: int) -> None:
    if tries > _SPINS + _YIELDS:
        _usleep(_SLEEP_MICROSECONDS)
    elif tries > _SPINS:
        _sched_yield()


@njit("void(i8, i8, i8, i8, i8)", **_OPTIONS)
def _share_phase(board: int, tasks: int, count: int, slots: int, threads: int) -> None:
    number = _read(board + _OFFER, 0) + 1
    done = _read(board + _DONE, 0) + count
    _write(board + _OFFER, 0)  # so that no helper takes parts of two offers for one
    _write(board + _OFFER + _WORD, tasks)
    _write(board + _OFFER + 2 * _WORD, count)
    _write(board + _OFFER + 3 * _WORD, slots)
    _write(board + _OFFER, number)
    _take_tasks(board, number, tasks, count, slots, 0, threads)
    tries = 0
    while _read(board + _DONE, 0) < done:
        tries += 1
        _pause(tries)


@njit("b1(i8, i8, i8, i8)", **_OPTIONS)
def run_program(program: int, update: int, board: int, threads: int) -> bool:
    """Run one update as thread 0. Return False, with nothing done, if a stop flag is set."""
    if _flag(_get(program, 4), 0) or _flag(_get(program, 5), 0):
        return False
    slots = _get(program, 2)
    for slot in range(slots, slots + 3 * _WORD * _get(program, 3), 3 * _WORD):
        _put(slot, _get(slot, 1) + update * _get(slot, 2))
    for phase in range(_get(program, 0), _get(program, 1), 3 * _WORD):
        tasks = _get(phase, 0)
        if threads > 1 and _get(phase, 2):
            _share_phase(board, tasks, _get(phase, 1), slots, threads)
        else:
            for task in range(_get(phase, 1)):
                _run_task(tasks + 3 * _WORD * task, slots, 0)
    return True


@njit("b1(i8[::1], i8, i8, i8)", **_OPTIONS)
def run_programs(programs: np.ndarray, first: int, board: int, threads: int) -> bool:
    """Run a burst of updates, numbered from `first`. Return False if one was stopped."""
    _write(board + _RUNNING, 1)
    goes_on = True
    for index in range(len(programs)):
        goes_on = goes_on and run_program(programs[index], first + index, board, threads)
    _write(board + _RUNNING, 0)
    return goes_on


@njit("void(i8, i8, i8)", **_OPTIONS)
def help_out(board: int, thread: int, threads: int) -> None:
    """Take tasks from the phases on offer, until there has been no burst for a while."""
    seen = 0
    tries = 0
    while tries <= _SPINS + _YIELDS or _read(board + _RUNNING, 0):
        number = _read(board + _OFFER, 0)
        tasks = _read(board + _OFFER, 1)
        count = _read(board + _OFFER, 2)
        slots = _read(board + _OFFER, 3)
        if number > seen and _read(board + _OFFER, 0) == number:
            _take_tasks(board, number, tasks, count, slots, thread, threads)
            seen = number
            tries = 0
        tries += 1
        _pause(tries)
