"""Finds the axis along which each node's work can be cut into blocks, and the size of the blocks.

A batch's rows begin where steps are gathered, and are followed through the views. Other large nodes
are cut along an axis of their own. The choices affect only speed, and never depend on the number of
threads, so that changes no bit of a result.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from rollcast.accel.graph import build
from rollcast.accel.graph.fusion import Kernel
from rollcast.accel.graph.ir import (
    REDUCTIONS,
    Graph,
    Node,
    Shape,
    View,
    compose,
    rewrite,
    row_major,
)

LINE = 16
"""The number of floats in a cache line, and in the widest vector."""
_LEAST_ROWS = 8
_BLOCK_ELEMENTS = 8192
"""The target size of the widest node's block, so that a layer's blocks stay in the cache."""
_BLOCK_ROWS = 64, 4096
_SHARING_BLOCK_ROWS = 128
_MOST_BLOCKS = 256
_WORK_TO_HALVE = 1_000_000
"""The operations that repay cutting rows in two, when they would fit in one block."""


class Rows(NamedTuple):
    axis: int
    """The axis to cut into blocks. For a reduction across the rows, it is one that is reduced."""
    size: int
    is_batch: bool


class BlockCall(NamedTuple):
    """A `call`'s function that any thread may run, on a block of its first axis at a time."""

    function: Callable[..., Any]
    cut_arguments: int
    """How many of the first arguments are cut into blocks, as the result is."""
    work: int
    is_batch: bool = False
    gives_parts: bool = False
    """Whether the result has one item for each block, and not one for each row."""

    def __call__(self, *arrays: Any) -> None:
        self.function(*arrays)

    def rows(self, node: Node) -> Rows:
        return Rows(0, node.args[0].shape[0], self.is_batch)


def call_block_size(rows: int) -> int:
    """Return the number of rows that a call is given at once, and shares work between."""
    blocks = min(2 * math.ceil(rows / _SHARING_BLOCK_ROWS / 2), _MOST_BLOCKS)
    return min(rows, math.ceil(rows / blocks / LINE) * LINE)


def follow(view: View, rows: Rows) -> tuple[int | None, bool]:
    """Return the view's axis that runs along its node's rows, and whether it is just those rows."""
    shape = view.node.shape
    unit = tuple(int(axis == rows.axis) for axis in range(len(shape)))
    if not (found := compose(*view[1:], shape, unit)):
        return None, False
    moving = [axis for axis, step in enumerate(found[0]) if step]
    if not moving:
        return None, False
    axis = max(moving, key=found[0].__getitem__)
    return axis, len(moving) == 1 and found[0][axis] == 1 and view.shape[axis] == rows.size


class RowAnalysis:
    def __init__(self, graph: Graph) -> None:
        self.rows: dict[Node, Rows] = {}
        self.partials: set[Node] = set()
        """Nodes that hold each block's part of a reduction across rows."""
        self._of_kernel: dict[Kernel, Rows | None] = {}
        graph = rewrite(graph, self._find_rows)
        self._blocks = _block_sizes(self.rows)
        self.graph = rewrite(graph, self._reduce_by_blocks)

    def block_size(self, rows: Rows) -> int:
        return self._blocks.get(rows[1:], rows.size)

    def blocks(self, rows: Rows | None) -> int:
        return math.ceil(rows.size / self.block_size(rows)) if rows else 1

    def along(self, view: View) -> Rows | None:
        """Return the rows of a view's node as an axis of the view, if it has just those."""
        if rows := self.rows.get(view.node):
            axis, is_exact = follow(view, rows)
            if is_exact and axis is not None:
                return rows._replace(axis=axis)
        return None

    def of_kernel(self, kernel: Kernel) -> Rows | None:
        if kernel not in self._of_kernel:
            node = kernel.target.node
            if isinstance(kernel.call, BlockCall):
                rows: Rows | None = kernel.call.rows(node)
            elif node in self.partials or kernel.value == node.whole:
                rows = self.rows.get(kernel.value.node)
            else:
                rows = self.along(kernel.value) or self.along(kernel.target)
            self._of_kernel[kernel] = rows
        return self._of_kernel[kernel]

    def may_inline(self, kernel: Kernel, view: View) -> bool:
        """Return whether a node can join a kernel, and still be cut as it would be alone."""
        rows = self.rows.get(view.node)
        if not rows or (kernel.target.node in self.partials and view == kernel.value):
            return True
        if rows.axis >= len(view.node.shape):
            return self.blocks(self.of_kernel(kernel)) == 1
        is_light = not rows.is_batch and view.node.op not in REDUCTIONS
        own = self.along(view)
        return is_light or (own is not None and own == self.of_kernel(kernel))

    def _find_rows(self, node: Node, _: Node) -> View:
        """Note a node's rows. First give them an axis, if a reshape has joined them with others."""
        for number in range(len(node.args) if node.op not in ("assemble", "call") else 0):
            arg = node.args[number]
            rows = self.rows.get(arg.node)
            if not rows or not rows.is_batch or rows.axis >= len(arg.node.shape):
                continue
            step = arg.node.whole.strides[rows.axis]
            shared = node.shape if node.op == "gather" else arg.shape
            for axis, (size, stride) in enumerate(zip(shared, arg.strides, strict=False)):
                inner = step // stride if stride > 0 and step % stride == 0 else 0
                if inner and size > rows.size and size % (inner * rows.size) == 0:
                    node = _split(node, axis, (size // inner // rows.size, rows.size, inner))
                    break
        if rows := self._choose(node):
            self.rows[node] = rows
        return node.whole

    def _choose(self, node: Node) -> Rows | None:
        rank = len(node.shape)
        if node.op == "input":  # it has two axes only if it has a row for each observation
            return Rows(0, node.shape[0], True) if rank == 2 and node.shape[0] > 1 else None
        if node.op == "call":
            call = node.attribute
            has_rows = isinstance(call, BlockCall) and not call.gives_parts and node.shape[0] > 1
            return call.rows(node) if has_rows else None
        if not node.args:
            return None
        rows = self._inherited(node)
        if rows and node.op == "dot" and rows.axis >= rank:
            # With a large result, the blocks' parts would cost more than the operands do.
            parts = max(2, rows.size // 128) * node.size
            if parts >= sum(arg.node.size for arg in node.args):
                rows = None
        if rows or node.op == "assemble":
            return rows
        if node.op == "gather":
            varying = [n for n in range(rank) if any(index.strides[n] for index in node.args[1:])]
            if varying and max(node.shape[n] for n in varying) >= _LEAST_ROWS:
                axis = max(varying, key=node.shape.__getitem__)
                return Rows(axis, node.shape[axis], True)
        is_large = node.size >= _BLOCK_ELEMENTS or _work(node) >= _WORK_TO_HALVE // 4
        shape = node.shape if node.size > 1 or node.op not in REDUCTIONS else node.args[0].shape
        if not (is_large or math.prod(shape) >= _BLOCK_ELEMENTS):
            return None
        return next(
            (Rows(n, size, False) for n, size in enumerate(shape) if size >= 2 * LINE), None
        )

    def _inherited(self, node: Node) -> Rows | None:
        found = []
        for number, arg in enumerate(node.args):
            rows = self.rows.get(arg.node)
            if not rows or not rows.is_batch:
                continue
            axis, is_exact = follow(arg, rows)
            if axis is None or (node.op == "gather" and axis >= len(node.shape)):
                continue
            size = arg.shape[axis]
            if node.op == "assemble":
                stride = node.attribute[number][1][axis]
                if stride not in node.whole.strides:
                    continue
                axis = node.whole.strides.index(stride)
                size = node.shape[axis]
            if size >= _LEAST_ROWS or (is_exact and node.op != "dot"):
                found.append((axis < len(node.shape), is_exact, Rows(axis, size, True)))
        rows = max(found)[2] if found else None
        return rows if rows and rows.size >= _LEAST_ROWS else None

    def _reduce_by_blocks(self, node: Node, old: Node) -> View | None:
        """Have each block reduce its own rows. Their parts are then reduced in a fixed order."""
        if not (rows := self.rows.pop(old, None)):
            return None
        self.rows[node] = rows
        if rows.axis < len(node.shape) or self.blocks(rows) == 1:
            return None
        shape = self.blocks(rows), *node.shape
        parts = Node("assemble", (node.whole,), shape, node.dtype, (node.whole[1:],))
        self.partials.add(parts)
        total = build.reduce("sum" if node.op == "dot" else node.op, [parts.whole], [0])
        return total.reshape(node.shape)


def _split(node: Node, axis: int, sizes: Shape) -> Node:
    """Return the node with several axes in place of one of its own, or of those that it reduces."""
    sizes = tuple(size for size in sizes if size > 1)

    def split(view: View) -> View:
        steps = (view.strides[axis] * step for step in row_major(sizes))
        shape = (*view.shape[:axis], *sizes, *view.shape[axis + 1 :])
        return view._replace(
            shape=shape, strides=(*view.strides[:axis], *steps, *view.strides[axis + 1 :])
        )

    shape = split(node.whole).shape if axis < len(node.shape) else node.shape
    return Node(node.op, tuple(map(split, node.args)), shape, node.dtype, node.attribute)


def _work(node: Node) -> int:
    return node.args[0].size if node.op in REDUCTIONS else node.size


def _block_sizes(all_rows: dict[Node, Rows]) -> dict[tuple[int, bool], int]:
    """Return one size for all the rows that are alike, so that their kernels can share blocks."""
    alike: defaultdict[tuple[int, bool], list[Node]] = defaultdict(list)
    for node, rows in all_rows.items():
        alike[rows[1:]].append(node)
    sizes = {}
    for (size, is_batch), nodes in alike.items():
        width = max(node.size // size for node in nodes) or 1
        wanted = min(max(_BLOCK_ELEMENTS // width, _BLOCK_ROWS[0]), _BLOCK_ROWS[1])
        if any(node.op == "call" for node in nodes):
            sizes[size, is_batch] = call_block_size(size)
            continue
        blocks = min(round(size / wanted), _MOST_BLOCKS)
        if blocks < 2:
            blocks = 2 if sum(map(_work, nodes)) >= _WORK_TO_HALVE else 1
        # Equal blocks share their code, and an even number of them shares out well.
        blocks += blocks % 2 * (blocks > 1)
        lines = math.ceil(size / blocks / LINE)
        nearby = sorted(range(lines * 2 // 3 + 1, lines * 3 // 2 + 1), key=lambda n: abs(n - lines))
        lines = next((n for n in nearby if blocks > 4 and size % (n * LINE) == 0), lines)
        sizes[size, is_batch] = min(size, lines * LINE)
    return sizes
