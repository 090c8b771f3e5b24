"""Compiles a graph into one device kernel, and a table of the tasks that each launch runs."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rollcast.accel.backend import INDEX_OUT_OF_RANGE, check_array
from rollcast.accel.graph.convolutions import expand_convolutions
from rollcast.accel.graph.fusion import Kernel, Plan, add_writes, fuse, with_stored_values
from rollcast.accel.graph.ir import Graph, Node, View, arrays_of
from rollcast.accel.portable.emitter import TASK_HEADER, Emitter
from rollcast.accel.portable.mirror import Binding, Mirror, aligned
from rollcast.accel.portable.runtime import Buffer, Runtime, read_source

_NO_FAULT = np.zeros(1, np.int64)


class PortableProgram:
    def __init__(self, runtime: Runtime, graph: Graph, stop: str | None, learns: bool) -> None:
        graph = with_stored_values(expand_convolutions(graph))
        self.bindings: dict[str, Binding] = {}
        self.stop = stop
        self.mirror = Mirror(runtime)
        """The device's copy of this program's arrays, which no other program's runs disturb."""
        self._runtime = runtime
        self._learns = learns
        self._arrays = arrays_of(graph)
        self._plan = plan = add_writes(graph, fuse(graph))
        loaded = {view.node for kernel in plan.kernels for view in kernel.loads}
        self._written = {target.node for target, _ in graph}
        self._overwritten = {x.node for x, _ in graph if x.is_whole and not stop} - loaded
        self._has_indexes = any(x.op == "load" and x.inputs for k in plan.kernels for x in k.steps)
        self._launches: list[Kernel | tuple[int, int]] = []
        """The launches: each is a call, or a number of work-items and their tasks' first word."""
        self._words: list[int | View] = [0]
        """The table, after the word for faults. A view stands for its two words."""
        self._function = runtime.function(self._list_tasks(), "run")
        self._allocate()
        self._table_is_for: list[tuple[int, int]] | None = None
        self._in_use = self.mirror

    def bind(self, arrays: Mapping[str, np.ndarray], by_update: bool = False) -> None:
        for name, array in arrays.items():
            if node := self._arrays.get(name):
                check_array(node, array, by_update)
            if node or name == self.stop:
                self.bindings[name] = Binding(
                    array,
                    step=array[:1].nbytes if by_update else 0,
                    is_read=by_update or node not in self._overwritten,
                    is_written=node in self._written,
                    is_constant=not self._learns and node not in self._written,
                )

    def point_to(self, mirror: Mirror) -> None:
        """Point the tasks at the arrays' present places in `mirror`."""
        self._in_use = mirror
        bound = [self.bindings[name] for name in self._arrays]
        places = [(mirror.offsets[binding], binding.step) for binding in bound]
        if places != self._table_is_for:
            words = [
                n for x in self._words for n in ([x] if isinstance(x, int) else self._place(x))
            ]
            self._runtime.write(self._own, np.array(words, np.int64))
            self._table_is_for = places

    def run(self, update: int) -> None:
        """Queue one update. It waits only to make a call."""
        for launch in self._launches:
            if isinstance(launch, Kernel):
                self._call(launch, update)
            else:
                buffers = self._own, self._in_use.buffer
                self._runtime.for_each(self._function, *launch, update, *buffers)

    def take_fault(self) -> IndexError | None:
        """Return an error if an index has been out of range since the last call."""
        if not self._has_indexes or not self._runtime.fetch(self._own, 1, np.int64)[0]:
            return None
        self._runtime.write(self._own, _NO_FAULT)
        return IndexError(INDEX_OUT_OF_RANGE)

    def _list_tasks(self) -> str:
        """Fill in the launches and the table, and return the source."""
        cases: dict[str, int] = {}
        has_doubles = self._runtime.has_doubles
        self._word_count = 1
        for level in _levels(self._plan):
            emitted = [Emitter(x, self._is_bound, has_doubles) for x in level if not x.call]
            self._launches.append((sum(code.items for code in emitted), self._word_count))
            self._launches += [kernel for kernel in level if kernel.call]
            for code in emitted:
                length = TASK_HEADER + 2 * len(code.views)
                case = cases.setdefault(code.text, len(cases))
                self._words += code.items, length, case, *code.views
                self._word_count += length
        text = "\n".join(f"case {case}: {{\n{code}\nbreak;\n}}" for code, case in cases.items())
        return read_source("program.cl").replace("CASES", text)

    def _allocate(self) -> None:
        """Give each node that is stored a place in the program's own buffer, after the table."""
        self._offsets: dict[Node, int] = {}
        size = aligned(8 * self._word_count)
        for view in (x for kernel in self._plan.kernels for x in (kernel.target, *kernel.loads)):
            if not self._is_bound(view) and view.node not in self._offsets:
                self._offsets[view.node] = size
                size += aligned(view.node.size * np.dtype(view.dtype).itemsize)
        self._own = self._runtime.allocate(size)
        for node, offset in self._offsets.items():
            if node.op == "table":
                self._runtime.copy_in(self._own, np.frombuffer(node.attribute, node.dtype), offset)

    def _is_bound(self, view: View) -> bool:
        return view.node.op == "input" or view.node in self._plan.homes

    def _place(self, view: View) -> tuple[int, int]:
        """Return a view's offset in its buffer, and the step for each update, in bytes."""
        size = np.dtype(view.dtype).itemsize
        if home := self._plan.homes.get(view.node):
            view = view._replace(node=home.node, offset=home.offset + view.offset)
        if view.node.op != "input":
            return self._offsets[view.node] + size * view.offset, 0
        binding = self.bindings[view.node.attribute]
        return self._in_use.offsets[binding] + size * view.offset, binding.step

    def _locate(self, view: View, update: int) -> tuple[Buffer, int]:
        offset, step = self._place(view)
        return self._in_use.buffer if self._is_bound(view) else self._own, offset + update * step

    def _call(self, kernel: Kernel, update: int) -> None:
        assert kernel.call
        arrays = []
        for view in kernel.loads:
            low, high = view.span
            numbers = np.empty(high - low, view.dtype)
            buffer, offset = self._locate(view._replace(offset=low), update)
            self._runtime.copy_out(buffer, numbers, offset)
            strides = [stride * numbers.itemsize for stride in view.strides]
            arrays.append(as_strided(numbers[view.offset - low :], view.shape, strides))
        result = np.empty(kernel.target.shape, kernel.target.dtype)
        kernel.call(*arrays, result)
        buffer, offset = self._locate(kernel.target, update)
        self._runtime.copy_in(buffer, result, offset)


def _levels(plan: Plan) -> list[list[Kernel]]:
    """Group the kernels so that each needs only earlier groups. Calls keep their order."""
    level_of: dict[Kernel, int] = {}
    levels: defaultdict[int, list[Kernel]] = defaultdict(list)
    of_last_call = 0
    for kernel in plan.kernels:
        level = max((level_of[other] + 1 for other in plan.needs[kernel]), default=0)
        if kernel.call:
            level = of_last_call = max(level, of_last_call)
        level_of[kernel] = level
        levels[level].append(kernel)
    return list(levels.values())
