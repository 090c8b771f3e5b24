"""Chooses the order of each node's axes in memory, and where it lies.

A batch is stored with its rows innermost, so that vectors run along the batch however narrow a
layer is, and weights are read where they lie.
"""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from rollcast.accel.cpu.phases import Strand
from rollcast.accel.cpu.rows import LINE, RowAnalysis
from rollcast.accel.graph.fusion import Kernel, copy_kernel
from rollcast.accel.graph.ir import Graph, Node, Shape, View, compose, row_major, tidy, with_item

_LEAST_VECTOR = 8
_READS_TO_COPY = 6
"""How often a product must read each element for a transposed copy to pay."""


class Layouts:
    def __init__(self, graph: Graph, kernels: list[Kernel], analysis: RowAnalysis) -> None:
        self._analysis = analysis
        self._views: defaultdict[Node, list[View]] = defaultdict(list)
        self._plain = {value.node for _, value in graph}
        self._by_rows: dict[Node, bool] = {}
        self._strides: dict[tuple[Node, int], tuple[Shape, int]] = {}
        for kernel in kernels:
            views = [kernel.target, *kernel.loads]
            rows = analysis.of_kernel(kernel)
            is_by_rows = (rows and rows.is_batch) or any(x.op == "dot" for x in kernel.steps)
            for view in views:
                self._views[view.node].append(view)
                if kernel.call:
                    self._plain.add(view.node)
                elif not is_by_rows:
                    self._by_rows[view.node] = False

    def strides(self, node: Node, block: int = 0) -> tuple[Shape, int]:
        """Return a node's strides and the elements that it takes, or that one `block` does."""
        if (node, block) not in self._strides:
            rows = self._analysis.rows.get(node)
            shape = with_item(node.shape, rows.axis, block) if rows and block else node.shape
            axes = list(range(len(shape)))
            choices = []
            if node.args and node not in self._plain and len(shape) > 1:
                is_batch = rows and rows.is_batch and rows.axis < len(shape)
                if rows and is_batch and self._by_rows.get(node, True):
                    choices.append(_padded(shape, sorted(axes, key=lambda n: n == rows.axis)))
                choices.append(_padded(shape, axes))
            views = self._views[node]
            fitting = (x for x in choices if all(compose(*v[1:], node.shape, x[0]) for v in views))
            self._strides[node, block] = next(fitting, (row_major(shape), math.prod(shape)))
        return self._strides[node, block]

    def place(self, view: View, block: int = 0) -> tuple[Shape, int]:
        """Return a view's strides and offset in memory."""
        found = compose(*view[1:], view.node.shape, self.strides(view.node, block)[0])
        assert found
        return found

    def copy_for_products(self, kernels: list[Kernel]) -> list[Kernel]:
        """Add a transposed copy of each operand that its product could not read by vectors."""
        repeats = Counter(view for kernel in kernels for view in kernel.loads)
        copies: dict[View, Node] = {}
        result = []
        for kernel in kernels:
            if choice := self._operand_to_copy(kernel, repeats):
                number, axes = choice
                step = kernel.steps[number]
                source = step.attribute.permute(axes)
                if source not in copies:
                    copies[source] = Node("copy", (source,), source.shape, source.dtype)
                    result.append(copy_kernel(copies[source].whole, source))
                    self._by_rows[copies[source]] = False
                    if rows := self._analysis.along(source):
                        self._analysis.rows[copies[source]] = rows
                strides = dict(zip(axes, row_major(source.shape), strict=True))
                moved = tuple(strides.get(axis, 0) for axis in range(len(kernel.shape)))
                view = View(copies[source], kernel.shape, moved, 0)
                kernel.steps[number] = step._replace(attribute=view)
            result.append(kernel)
        return result

    def _operand_to_copy(self, kernel: Kernel, repeats: Counter) -> tuple[int, list[int]] | None:
        """Return the operand's step, and its axes in the order in which to store them."""
        operands = next((step.inputs for step in kernel.steps if step.op == "dot"), ())
        views = {number: kernel.steps[number].attribute for number in operands}
        strides = {number: self.place(view)[0] for number, view in views.items()}
        stored = self.place(kernel.target)[0]
        choices = []
        for axis, size in enumerate(kernel.target.shape if operands else ()):
            moving = [number for number in operands if strides[number][axis]]
            if size < _LEAST_VECTOR:
                continue
            if all(strides[number][axis] == 1 for number in moving):
                return None
            view = views[moving[0]]
            axes = [n for n, stride in enumerate(view.strides) if stride and n != axis] + [axis]
            elements = view.permute(axes).size
            if len(moving) == 1 and repeats[view] * view.size >= _READS_TO_COPY * elements:
                choices.append((elements * (1 if stored[axis] == 1 else 4), moving[0], axes))
        return min(choices)[1:] if choices else None


def _padded(shape: Shape, order: list[int]) -> tuple[Shape, int]:
    """Return strides and a size, with long rows padded to spread over the cache's sets."""
    strides = [0] * len(shape)
    size = 1
    for axis in reversed(order):
        strides[axis] = size
        size *= shape[axis]
        if axis == order[-1] and size > 2 * LINE:
            size = (math.ceil(size / LINE) | 1) * LINE
    return tidy(shape, tuple(strides)), size


class Location(NamedTuple):
    offset: int
    """The offset in bytes, in the program's own memory or, if `is_private`, in each thread's."""
    is_private: bool
    block: int
    """The rows that are held at a time, or 0 for all of them."""


class Memory:
    """Places nodes in memory. One that a single strand uses gets reusable space in each thread."""

    def __init__(self, phases: list[list[Strand]], layouts: Layouts, analysis: RowAnalysis) -> None:
        self.locations: dict[Node, Location] = {}
        self.shared_bytes = 0
        self.private_bytes = 0
        strands = [strand for phase in phases for strand in phase]
        users: defaultdict[Node, set[int]] = defaultdict(set)
        last: dict[Node, Kernel] = {}
        for number, strand in enumerate(strands):
            for kernel in strand.kernels:
                for view in (kernel.target, *kernel.loads):
                    users[view.node].add(number)
                    last[view.node] = kernel
        for strand in strands:
            used = 0
            free: defaultdict[int, list[int]] = defaultdict(list)
            sizes: dict[Node, int] = {}
            for kernel in strand.kernels:
                nodes = dict.fromkeys(view.node for view in (kernel.target, *kernel.loads))
                for node in nodes:
                    if node in self.locations or node.op == "input":
                        continue
                    rows = analysis.rows.get(node)
                    is_private = len(users[node]) == 1 and node.op != "table"
                    is_private = is_private and (strand.blocks == 1 or bool(rows))
                    block = analysis.block_size(rows) if rows and is_private else 0
                    block *= strand.blocks > 1
                    size = layouts.strides(node, block)[1] * np.dtype(node.dtype).itemsize
                    size = math.ceil(size / 64) * 64
                    if is_private:
                        sizes[node] = size
                        if not free[size]:
                            free[size].append(used)
                            used += size
                        self.locations[node] = Location(free[size].pop(), True, block)
                    else:
                        self.locations[node] = Location(self.shared_bytes, False, 0)
                        self.shared_bytes += size
                for node in nodes:
                    if node in sizes and last[node] is kernel:
                        free[sizes[node]].append(self.locations[node].offset)
            self.private_bytes = max(self.private_bytes, used)
