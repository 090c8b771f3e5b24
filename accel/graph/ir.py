"""The graph that every backend runs: nodes, strided views of them, and writes to named arrays.

A node's elements are numbered in row-major order, whatever layout a backend gives them. Each
argument is a view in that numbering, so reshaping, slicing and broadcasting need no operations.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

Shape = tuple[int, ...]

FLOAT_FUNCTIONS = {"exp", "log", "tanh", "sqrt", "floor", "sin", "cos"}
COMPARISONS = {"lt", "le", "eq", "ne"}
ELEMENTWISE = (
    dict.fromkeys((*FLOAT_FUNCTIONS, "copy", "cast", "neg", "abs", "relu"), 1)
    | dict.fromkeys((*COMPARISONS, "add", "sub", "mul", "div", "pow", "max", "min"), 2)
    | dict.fromkeys(("and", "or", "xor", "shift", "relu_grad"), 2)
    | {"where": 3}
)
"""The number of arguments of each elementwise operation, which have the node's shape.

Integer `div` rounds towards 0, `shift` is arithmetic and to the right, and `relu_grad(g, y)` is 0
where y <= 0 and g elsewhere.
"""
REDUCTIONS = {"sum": 1, "amax": 1, "amin": 1, "dot": 2}
"""Each reduction's number of arguments, whose last axes are reduced. `dot` sums a product."""
COMBINED_BY = {"sum": "add", "dot": "add", "amax": "max", "amin": "min"}

# The other operations, and what each has as its `attribute`:
#   input     the name of a flat array that the caller gives
#   const     a number; the node has no axes
#   table     its elements, as bytes
#   iota      nothing; each element is its own number
#   gather    nothing; a source with the node's axes and some more, then an index for each of those
#   assemble  the (shape, strides, offset) at which each argument is placed; later ones cover others
#   conv      the stride; an unpadded convolution of images, a weight and a bias
#   conv_weight_grad, conv_input_grad  the stride; the output's gradient, then the other operand
#   call      a Python function of the arguments' arrays and then the result's. It is never sent

_serial = count()


@dataclass(eq=False, slots=True)
class Node:
    """One operation. Nodes are equal only if they are the same object."""

    op: str
    args: tuple[View, ...] = field(repr=False)
    shape: Shape
    dtype: str
    attribute: Any = None
    number: int = field(default_factory=_serial.__next__)
    """A serial number, which is greater than each argument's."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole(self) -> View:
        return View(self, self.shape, row_major(self.shape), 0)


class View(NamedTuple):
    """A strided view of a node. An axis of size 1 has stride 0, so equal views compare equal."""

    node: Node
    shape: Shape
    strides: Shape
    offset: int

    @property
    def dtype(self) -> str:
        return self.node.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> tuple[int, int]:
        """The first element that the view reaches, and one past the last."""
        low, high = _reach(self.shape, self.strides)
        return self.offset + low, self.offset + high + 1

    @property
    def is_whole(self) -> bool:
        """Whether the view has all of the node's elements, in order."""
        return self.size == self.node.size and self.strides == row_major(self.shape)

    def permute(self, axes: Iterable[int]) -> View:
        """Return these axes in this order. One that is left out stays at its first index."""
        axes = list(axes)
        shape = tuple([self.shape[axis] for axis in axes])
        return View(self.node, shape, tuple([self.strides[axis] for axis in axes]), self.offset)

    def expand(self, shape: Shape) -> View:
        strides = (0,) * (len(shape) - len(self.shape)) + self.strides
        return View(self.node, shape, strides, self.offset)

    def insert(self, axis: int, *sizes: int) -> View:
        """Return the view repeated along new axes."""
        shape = (*self.shape[:axis], *sizes, *self.shape[axis:])
        strides = (*self.strides[:axis], *[0] * len(sizes), *self.strides[axis:])
        return View(self.node, shape, strides, self.offset)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> View:
        stride = self.strides[axis]
        shape = with_item(self.shape, axis, length)
        strides = with_item(self.strides, axis, stride * step * (length > 1))
        return View(self.node, shape, strides, self.offset + start * stride)

    def restride(self, shape: Shape, strides: Shape, offset: int = 0) -> View:
        """Return a view of this view's own row-major numbering. It copies only if it must."""
        if found := compose(shape, strides, offset, self.shape, self.strides):
            return View(self.node, shape, found[0], self.offset + found[1])
        copy = Node("copy", (self,), self.shape, self.dtype)
        return View(copy, shape, tidy(shape, strides), offset)

    def reshape(self, shape: Shape) -> View:
        return self.restride(shape, row_major(shape))


class Write(NamedTuple):
    target: View
    """Part of an `input` node, which is changed once all else has read it."""
    value: View


Graph = tuple[Write, ...]


@lru_cache(4096)
def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape))


@lru_cache(4096)
def _reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)


@lru_cache(4096)
def tidy(shape: Shape, strides: Shape) -> Shape:
    return tuple([stride * (size > 1) for size, stride in zip(shape, strides, strict=True)])


def with_item(items: Shape, index: int, item: int) -> Shape:
    return (*items[:index], item, *items[index + 1 :])


@lru_cache(1 << 16)
def compose(
    shape: Shape, strides: Shape, offset: int, base_shape: Shape, base_strides: Shape
) -> tuple[Shape, int] | None:
    """Return a view's strides and offset when the array that it numbers has `base_strides`.

    Return None if no strides describe it, as when it flattens a transposed array.
    """
    axes: list[tuple[int, int]] = []  # innermost first, and joined where they are contiguous
    for size, stride in zip(base_shape[::-1], base_strides[::-1], strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        elif size > 1:
            axes.append((size, stride))

    def digits(number: int) -> list[int]:
        found = []
        for size, _ in axes:
            number, digit = divmod(number, size)
            found.append(digit)
        return found

    def position(index: list[int]) -> int:
        return sum(digit * stride for digit, (_, stride) in zip(index, axes, strict=True))

    first = digits(offset)
    low = first.copy()
    high = first.copy()
    composed = []
    for size, stride in zip(shape, tidy(shape, strides), strict=True):
        step = [digit if stride > 0 else -digit for digit in digits(abs(stride))]
        for axis, digit in enumerate(step):
            (high if digit > 0 else low)[axis] += digit * (size - 1)
        composed.append(position(step))
    if any(a < 0 or b >= size for a, b, (size, _) in zip(low, high, axes, strict=True)):
        return None
    return tuple(composed), position(first)


def nodes_of(graph: Graph) -> list[Node]:
    """Return the nodes that the writes need, each after its arguments."""
    stack = [view.node for write in graph for view in write]
    found = set(stack)
    while stack:
        for view in stack.pop().args:
            if view.node not in found:
                found.add(view.node)
                stack.append(view.node)
    return sorted(found, key=lambda node: node.number)


def arrays_of(graph: Graph) -> dict[str, Node]:
    """Return the arrays that a graph reads or writes, by name."""
    return {node.attribute: node for node in nodes_of(graph) if node.op == "input"}


def rewrite(graph: Graph, replace: Callable[[Node, Node], View | None]) -> Graph:
    """Rebuild a graph, with each node replaced by what `replace(new, old)` gives, if anything.

    `new` is the `old` node with its arguments already rebuilt.
    """
    rebuilt: dict[Node, View] = {}

    def moved(view: View) -> View:
        new = rebuilt[view.node]
        return View(new.node, *view[1:]) if new.is_whole else new.restride(*view[1:])

    for old in nodes_of(graph):
        new = Node(old.op, tuple(map(moved, old.args)), old.shape, old.dtype, old.attribute)
        rebuilt[old] = replace(new, old) or new.whole
    return tuple(Write(moved(target), moved(value)) for target, value in graph)
