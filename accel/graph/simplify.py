"""Removes work that is repeated, or that nothing reads, from a graph."""

from typing import Any

from rollcast.accel.graph import build
from rollcast.accel.graph.ir import Graph, Node, Shape, View, compose, rewrite, row_major

_KEEPS_ZERO = {"mul": 2, "dot": 2, "sum": 1, "neg": 1, "copy": 1, "relu_grad": 1}
"""For each operation, the number of first arguments of which any zero makes the result zero."""


def share_equal_nodes(graph: Graph) -> Graph:
    """Return the graph with each repeated computation done once."""
    seen: dict[Any, View] = {}

    def first_of_its_kind(node: Node, _: Node) -> View:
        attribute = repr(node.attribute) if node.op == "const" else node.attribute  # -0.0 and NaN
        return seen.setdefault((node.op, node.args, node.shape, node.dtype, attribute), node.whole)

    return rewrite(graph, first_of_its_kind)


def read_parts_directly(graph: Graph) -> Graph:
    """Read a stack's parts where they are made, so that one that is not read is not computed.

    Nor is its gradient, which is the zeros of another stack.
    """
    zeros: set[Node] = set()

    def direct(node: Node, _: Node) -> View | None:
        args = tuple(map(_part_behind, node.args))
        for new, old in zip(args[: _KEEPS_ZERO.get(node.op, 0)], node.args, strict=False):
            is_zero = new.node.op == "const" and new.node.attribute == 0
            if old.node in zeros or (is_zero and new != old):
                zeros.add((zero := build.const(0, node.dtype, node.shape)).node)
                return zero
        node.args = args
        if node.op == "assemble" and len(node.shape) == 1:
            node.attribute, node.args = zip(*map(_unflattened, node.attribute, args), strict=True)
        return None

    return rewrite(graph, direct)


def _unflattened(place: tuple[Shape, Shape, int], part: View) -> tuple[Any, View]:
    """Give a flattened part its own shape, so that a gradient is computed straight into place."""
    if part.is_whole and place[1] == (1,):
        return (*part.node.whole[1:3], place[2]), part.node.whole
    return place, part


def _part_behind(view: View) -> View:
    """Return the same elements from an `assemble`'s argument, if they all come from one."""
    if view.node.op != "assemble":
        return view
    start, stop = view.span
    for where, part in reversed(list(zip(view.node.attribute, view.node.args, strict=True))):
        place = View(view.node, *where)
        low, high = place.span
        if start < high and low < stop:
            is_inside = low <= start and stop <= high and place.strides == row_major(place.shape)
            found = is_inside and compose(*view[1:3], view.offset - low, *part[1:3])
            return View(part.node, view.shape, found[0], part.offset + found[1]) if found else view
    return view
