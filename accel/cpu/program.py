"""Compiles a graph into the tables that the scheduler runs."""

import ctypes
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rollcast.accel.backend import INDEX_OUT_OF_RANGE, check_array
from rollcast.accel.cpu import scheduler
from rollcast.accel.cpu.code.instructions import constant
from rollcast.accel.cpu.code.loops import Access, Loops
from rollcast.accel.cpu.code.machine import addresses_of
from rollcast.accel.cpu.conv_calls import lower_convolutions
from rollcast.accel.cpu.layout import Layouts, Memory
from rollcast.accel.cpu.phases import Strand, split_into_phases
from rollcast.accel.cpu.rows import BlockCall, RowAnalysis
from rollcast.accel.graph.fusion import Kernel, add_writes, fuse, with_stored_values
from rollcast.accel.graph.ir import Graph, View, arrays_of, with_item
from rollcast.accel.graph.simplify import read_parts_directly

_WORK_TO_SHARE = 60_000
"""The operations in a phase that repay offering it to other threads."""
_NO_BASE, _OWN_MEMORY = range(2)
"""The first two slots: one for absolute addresses, and one for the program's own memory."""
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))

_Argument = tuple[int, int, int, int]


class CpuProgram:
    def __init__(self, graph: Graph, threads: int, stop: str | None = None) -> None:
        graph = with_stored_values(lower_convolutions(read_parts_directly(graph)))
        self._analysis = analysis = RowAnalysis(graph)
        graph = analysis.graph
        kernels = fuse(graph, analysis.may_inline)
        self._layouts = Layouts(graph, kernels, analysis)
        self._plan = add_writes(graph, self._layouts.copy_for_products(kernels))
        self.phases = split_into_phases(self._plan, analysis)
        self.work = sum(map(_work, self._plan.kernels))
        """About how many operations one run takes."""
        self._arrays = arrays_of(graph)
        self._slot_of = {name: number for number, name in enumerate(self._arrays, 2)}
        self._slots = np.zeros((len(self._arrays) + 2, 3), np.int64)
        self._bound: dict[str, np.ndarray] = {}
        self._updates = dict.fromkeys(self._arrays, 0.0)
        """How many updates each array has been bound for."""
        self._most_updates = 0 if self._updates else math.inf
        self._stop = stop
        self._errors: list[BaseException] = []
        self._kept: list[Any] = []
        """The objects that the tables point to, kept alive."""
        self._allocate(threads)
        self._header = self._tables()
        self.address = self._header.ctypes.data

    def __copy__(self) -> "CpuProgram":
        """Return a program that shares this one's code and memory, and is bound by itself."""
        twin = object.__new__(CpuProgram)
        own = {name: getattr(self, name).copy() for name in ("_slots", "_header", "_bound")}
        vars(twin).update(vars(self), **own, address=own["_header"].ctypes.data)
        twin._header[2] = twin._slots.ctypes.data
        return twin

    def bind(self, arrays: Mapping[str, np.ndarray], by_update: bool = False) -> None:
        for name, array in arrays.items():
            if name == self._stop:
                self._header[5] = array.ctypes.data
            if slot := self._slot_of.get(name):
                check_array(self._arrays[name], array, by_update)
                self._slots[slot, 1:] = array.ctypes.data, array.strides[0] if by_update else 0
                self._updates[name] = len(array) if by_update else math.inf
            self._bound[name] = array
        self._most_updates = min(self._updates.values(), default=math.inf)

    def address_for(self, update: int) -> int:
        """Return the program's address. Raise ValueError if it has no array for this update."""
        if update >= self._most_updates:
            missing = [name for name, count in self._updates.items() if update >= count]
            raise ValueError(f"Update {update} has no array bound for {', '.join(missing)}")
        return self.address

    def check(self) -> None:
        """Raise what went wrong in the last run, if anything did."""
        if self._fault[0]:
            self._fault[0] = 0
            errors = self._errors.copy()
            self._errors.clear()
            raise errors[0] if errors else IndexError(INDEX_OUT_OF_RANGE)

    def _allocate(self, threads: int) -> None:
        self._memory = memory = Memory(self.phases, self._layouts, self._analysis)
        size = memory.shared_bytes + threads * memory.private_bytes
        padded = np.zeros(size + 128, np.uint8)
        own = padded[-padded.ctypes.data % 64 :]
        self._fault = own[size : size + 1]
        self._slots[_OWN_MEMORY, 1] = own.ctypes.data
        for node, location in memory.locations.items():
            if node.op == "table":
                own[location.offset :][: len(node.attribute)] = np.frombuffer(node.attribute, "u1")

    def _tables(self) -> np.ndarray:
        strands = [strand for phase in self.phases for strand in phase]
        lists = {id(strand): self._call_lists(strand) for strand in strands}
        calls = [call for pair in lists.values() for calls in pair for call in calls]
        addresses = addresses_of(code for code, _ in calls if isinstance(code, Loops))
        phases: list[int] = []
        for phase in self.phases:
            tasks = []
            for number, strand in enumerate(phase):
                bounds = [self._call_table(calls, addresses) for calls in lists[id(strand)]]
                target = strand.kernels[-1].target
                is_part = len(target.node.shape) == 1 < len(target.shape) and strand.blocks > 1
                for block in range(strand.blocks):
                    # A thread's share is the same blocks of each strand.
                    place = (block + (number + 0.5) / len(phase)) / strand.blocks
                    if is_part:  # of a flat gradient, whose spans the threads then share out
                        place = (target.offset + target.size * place) / target.node.size
                    tasks.append((place, *bounds[-(block == strand.blocks - 1)], block))
            kernels = [kernel for strand in phase for kernel in strand.kernels]
            is_shared = 1 < len(tasks) <= scheduler.MOST_TASKS
            is_shared &= sum(map(_work, kernels)) >= _WORK_TO_SHARE
            # MPI, for one, may be called only from the main thread.
            is_shared &= all(isinstance(x.call, BlockCall | None) for x in kernels)
            first, _ = self._table([word for task in sorted(tasks) for word in task[1:]])
            phases += first, len(tasks), is_shared
        slots = self._slots.ctypes.data, len(self._slots)
        return np.array([*self._table(phases), *slots, *[self._fault.ctypes.data] * 2], np.int64)

    def _call_table(self, calls: list[Any], addresses: Mapping[Loops, int]) -> tuple[int, int]:
        words: list[int] = []
        for code, arguments in calls:
            if len(arguments) > scheduler.MOST_ARGUMENTS:
                raise ValueError(f"A kernel reads {len(arguments)} arrays, which is too many")
            words += addresses[code] if isinstance(code, Loops) else code, len(arguments)
            words += (word for argument in arguments for word in argument)
        return self._table(words)

    def _table(self, words: list[int]) -> tuple[int, int]:
        self._kept.append(table := np.array(words, np.int64))
        return table.ctypes.data, table.ctypes.data + table.nbytes

    def _call_lists(self, strand: Strand) -> list[list[tuple[Any, list[_Argument]]]]:
        """Return the calls for a whole block and, if the last is shorter, those for that one."""
        rows = self._analysis.of_kernel(strand.kernels[0])
        sizes = [0]
        if rows and strand.blocks > 1:
            block = self._analysis.block_size(rows)
            sizes = [block, rows.size % block][: 1 + bool(rows.size % block)]
        return [[self._call(kernel, size) for kernel in strand.kernels] for size in sizes]

    def _call(self, kernel: Kernel, size: int) -> tuple[Any, list[_Argument]]:
        """Return a kernel's code and arguments, for `size` of its rows or, with 0, for all."""
        rows = self._analysis.of_kernel(kernel) if size else None
        rank = len(kernel.shape)
        accesses: list[Any] = []
        arguments = []
        gives_parts = getattr(kernel.call, "gives_parts", False)
        gives_parts |= kernel.target.node in self._analysis.partials

        def add(view: View, is_iota: bool = False, is_cut: bool = True) -> int:
            place = (_NO_BASE, view.offset, view.strides, 0, 0) if is_iota else self._locate(view)
            slot, offset, strides, by_thread, is_block = place
            by_block = 0
            if rows and is_cut and not is_block:
                by_block = strides[rows.axis] * self._analysis.block_size(rows)
            if rows and gives_parts and view.node is kernel.target.node:
                by_block = self._locate(view.node.whole)[2][0]
            arguments.append((slot, offset, by_block, by_thread))
            if kernel.call:
                shape = with_item(view.shape, rows.axis, size) if rows and is_cut else view.shape
                accesses.append((shape, strides, view.dtype))
            else:
                indexed = tuple(zip(view.shape[rank:], strides[rank:], strict=True))
                accesses.append(Access(strides[:rank], indexed))
            return len(accesses) - 1

        if kernel.call:
            for number, view in enumerate(kernel.loads):
                add(view, is_cut=number < getattr(kernel.call, "cut_arguments", 0))
            target = kernel.target.permute([1]) if gives_parts else kernel.target
            add(target, is_cut=not gives_parts)
            return self._callback(kernel.call, accesses), arguments
        add(kernel.target.insert(len(kernel.target.shape), *kernel.reduced))
        steps = []
        for step in kernel.steps:
            if step.op == "const":
                step = step._replace(attribute=constant(step.attribute, step.dtype).text)
            elif step.op in ("load", "iota"):
                step = step._replace(attribute=add(step.attribute, step.op == "iota"))
            steps.append(step)
        arguments.append((_NO_BASE, self._fault.ctypes.data, 0, 0))
        shape = with_item(kernel.shape, rows.axis, size) if rows else kernel.shape
        return Loops(shape, len(kernel.target.shape), tuple(steps), tuple(accesses)), arguments

    def _locate(self, view: View) -> tuple[int, int, tuple[int, ...], int, int]:
        """Return a view's slot, its offset, strides and step by thread in bytes, and its block."""
        size = np.dtype(view.dtype).itemsize
        if home := self._plan.homes.get(view.node):
            view = view._replace(node=home.node, offset=home.offset + view.offset)
        if view.node.op == "input":
            strides = tuple([size * stride for stride in view.strides])
            return self._slot_of[view.node.attribute], size * view.offset, strides, 0, 0
        memory = self._memory
        start, is_private, block = memory.locations[view.node]
        strides, offset = self._layouts.place(view, block)
        start += size * offset + is_private * memory.shared_bytes
        strides = tuple([size * stride for stride in strides])
        return _OWN_MEMORY, start, strides, is_private * memory.private_bytes, block

    def _callback(self, function: Callable[..., None], places: list[Any]) -> int:
        """Return the address of a C function that calls `function` with arrays."""
        known: dict[tuple[int, ...], list[np.ndarray]] = {}
        errors = self._errors
        fault = self._fault

        def call(addresses: Any) -> None:
            try:
                key = tuple(addresses[: len(places)])
                if not (arrays := known.get(key)):
                    if len(known) > scheduler.MOST_TASKS:
                        known.clear()
                    arrays = [_array_at(at, *x) for at, x in zip(key, places, strict=True)]
                    known[key] = arrays
                function(*arrays)
            except BaseException as error:  # C cannot pass it on
                errors.append(error)
                fault[0] = 1

        self._kept.append(callback := _CALLBACK(call))
        return ctypes.cast(callback, ctypes.c_void_p).value or 0


def _array_at(address: int, shape: Any, strides: Any, dtype: str) -> np.ndarray:
    first = np.frombuffer((ctypes.c_char * np.dtype(dtype).itemsize).from_address(address), dtype)
    return as_strided(first, shape, strides)


def _work(kernel: Kernel) -> int:
    if kernel.call:
        return getattr(kernel.call, "work", 0)
    each = 1 if any(step.op == "dot" for step in kernel.steps) else 1 + len(kernel.steps)
    return each * int(np.prod(kernel.shape))
