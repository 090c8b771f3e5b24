"""Writes a graph as plain C99 loops, which need no runtime.

Its arrays are the members of a struct that `self` points to. So is all that it stores on the way.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rollcast.accel.graph.convolutions import expand_convolutions
from rollcast.accel.graph.fusion import Kernel, copy_kernel, fuse, with_stored_values
from rollcast.accel.graph.ir import Graph, Node, Shape, View, row_major, with_item
from rollcast.accel.portable.emitter import TileEmitter
from rollcast.accel.portable.expressions import c_type, literal

_TILE = 64
"""The most sums that are made side by side."""


def _standard_type(dtype: str) -> str:
    return {"float32": "float", "float64": "double", "bool": "bool"}.get(dtype, f"{dtype}_t")


def member(name: str, shape: Shape, dtype: str) -> tuple[View, str]:
    """Return an input of a graph that is the struct's member of this name, and its declaration."""
    node = Node("input", (), shape, dtype, f"self->{name}" if shape else f"(&self->{name})")
    return node.whole, f"{_standard_type(dtype)} {name}{f'[{node.size}]' if shape else ''};"


class PlainC:
    """The statements that run some graphs, and what they need. Each input is a `member`."""

    def __init__(self) -> None:
        self._sizes: Counter[str] = Counter()
        self._offsets: dict[Node, int] = {}
        self._tables: dict[tuple[str, bytes], str] = {}

    def statements(self, graph: Graph) -> tuple[str, str]:
        """Return the statements that compute a graph's values, and those that then write them.

        The first set the variable `fault` if an index is out of range.
        """
        graph = with_stored_values(expand_convolutions(graph))
        tiles = (tile for kernel in fuse(graph) for tile in _tiles(kernel))
        return self._loops(tiles), self.copies(graph)

    def copies(self, graph: Graph) -> str:
        """Return the statements for writes whose values are already there."""
        return self._loops(copy_kernel(*write) for write in graph)

    def _loops(self, kernels: Iterable[Kernel]) -> str:
        return "\n".join(_indented(line for kernel in kernels for line in _Loops(kernel, self)))

    def scratch(self) -> str:
        """Return the declaration of the member that holds what the statements store."""
        arrays = (f"{_standard_type(x)} of_{x}[{size}];" for x, size in self._sizes.items())
        return f"struct {{ {' '.join(arrays)} }} scratch;"

    def tables(self) -> Iterator[str]:
        """Yield the definitions of the constants that the statements read."""
        for (dtype, data), name in self._tables.items():
            numbers = [literal(x, dtype) for x in np.frombuffer(data, dtype).tolist()]
            rows = (", ".join(numbers[n : n + 6]) for n in range(0, len(numbers), 6))
            yield f"static const {c_type(dtype)} {name}[] = {{\n  " + ",\n  ".join(rows) + "\n};"

    def place(self, view: View, order: list[int]) -> tuple[str, View]:
        """Return the array that a view is of, and the view within it.

        A constant gets a table of its own, whose axes lie in the `order` of the loops.
        """
        node = view.node
        if node.op == "input":
            return node.attribute, view
        if node.op != "table":
            if node not in self._offsets:
                self._offsets[node] = self._sizes[node.dtype]
                self._sizes[node.dtype] += node.size
            offset = view.offset + self._offsets[node]
            return f"self->scratch.of_{node.dtype}", view._replace(offset=offset)
        moving = view.permute(order := [axis for axis in order if view.strides[axis]])
        numbers = np.frombuffer(node.attribute, node.dtype)[view.offset :]
        data = as_strided(numbers, moving.shape, [numbers.itemsize * x for x in moving.strides])
        name = self._tables.setdefault((node.dtype, data.tobytes()), f"table{len(self._tables)}")
        strides = dict(zip(order, row_major(moving.shape), strict=True))
        packed = tuple(strides.get(axis, 0) for axis in range(len(view.shape)))
        return name, View(node, view.shape, packed, 0)


class _Loops(TileEmitter):
    """A kernel's loops. The target's last axis is the innermost, even inside a reduction."""

    _INDEX = "i32"
    _FAULT = "fault"
    _FLOAT_SUFFIX = "f"

    def __init__(self, kernel: Kernel, program: PlainC) -> None:
        self._program = program
        *self._outer, size = kernel.target.shape or (1,)
        loop = f"for (i32 t = 0; t < {size}; t++) {{"
        super().__init__(kernel, size, loop + f"\ni32 x{len(self._outer)} = t;" * (size > 1))

    def __iter__(self) -> Iterator[str]:
        for axis, size in enumerate(self._outer):
            if size > 1:
                yield f"for (i32 x{axis} = 0; x{axis} < {size}; x{axis}++)"
        yield from ("{", *"\n".join(self._lines).splitlines(), "}")

    def _element(self, view: View, indexes: Sequence[str] = ()) -> str:
        order = sorted(range(len(view.shape)), key=lambda axis: axis == len(self._outer))
        name, view = self._program.place(view, order)
        return f"{name}[{view.offset}{self._position(view, indexes, 1)}]"


def _tiles(kernel: Kernel) -> Iterator[Kernel]:
    """Cut a reduction into kernels that have a short new last axis, of sums to make side by side.

    A compiler may vectorise across sums, but not within one, which would change its rounding.
    """
    shape = kernel.target.shape
    if not shape or not kernel.reduced:
        yield kernel
        return
    stored = [x for x in kernel.loads if x.node.op != "table" and any(x.strides[len(shape) :])]

    def merit(axis: int) -> tuple[bool, int, int]:
        stride = max((abs(view.strides[axis]) for view in stored), default=0)
        return stride <= 1 and shape[axis] >= 8, -stride, shape[axis]

    axis = max(range(len(shape)), key=merit)
    start = 0
    for side in _TILE, shape[axis] % _TILE // 4 * 4, shape[axis] % 4:
        if count := side and (shape[axis] - start) // side:
            cut = axis, start, count, side, len(shape)
            steps = [
                x._replace(attribute=_cut(x.attribute, *cut)) if x.op in ("load", "iota") else x
                for x in kernel.steps
            ]
            yield replace(kernel, target=_cut(kernel.target, *cut), steps=steps)
            start += count * side


def _cut(view: View, axis: int, start: int, count: int, side: int, last: int) -> View:
    """Return `count` tiles along an axis, with the place within a tile as the new axis `last`."""
    tiles = view.narrow(axis, start, count, side).insert(last, side)
    return tiles._replace(strides=with_item(tiles.strides, last, view.strides[axis] * (side > 1)))


def _indented(lines: Iterable[str]) -> Iterator[str]:
    depth = 1
    for line in lines:
        depth -= line == "}"
        yield "  " * depth + line
        depth += line.endswith("{")
