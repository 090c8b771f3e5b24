"""Turns a graph for one row into a graph for any number, each of which is treated alike."""

import math
from collections.abc import Collection
from itertools import count

from rollcast.accel.graph.convolutions import expand_convolutions
from rollcast.accel.graph.ir import REDUCTIONS, Graph, Node, View, Write, nodes_of, tidy


def with_rows(graph: Graph, rows: int, names: Collection[str]) -> Graph:
    """Give the named arrays, and all that depends on them, a first axis of `rows`.

    The graph must write only named arrays.
    """
    batched: dict[Node, Node] = {}
    copies: dict[Node, Node] = {}

    def extended(view: View, step: int) -> View:
        shape = rows, *view.shape
        return View(view.node, shape, tidy(shape, (step, *view.strides)), view.offset)

    def copied(view: View) -> View:
        return view._replace(node=copies[view.node])

    def moved(view: View) -> View:
        if node := batched.get(view.node):
            return extended(view._replace(node=node), view.node.size)
        return extended(copied(view), 0)

    for node in nodes_of(graph):
        is_named = node.op == "input" and node.attribute in names
        if not (is_named or any(arg.node in batched for arg in node.args)):
            args = tuple(map(copied, node.args))
            copies[node] = Node(node.op, args, node.shape, node.dtype, node.attribute)
            continue
        attribute = node.attribute
        if node.op.startswith("conv"):
            images, *others = node.args
            if node.op != "conv" or node.shape[0] > 1 or any(x.node in batched for x in others):
                return with_rows(expand_convolutions(graph), rows, names)
            args = (moved(images).permute([0, 2, 3, 4]), *map(copied, others))
            batched[node] = Node("conv", args, (rows, *node.shape[1:]), node.dtype, attribute)
            continue
        if node.op == "assemble":
            attribute = tuple(extended(View(node, *place), node.size)[1:] for place in attribute)
        args = tuple(map(moved, node.args))
        batched[node] = Node(node.op, args, (rows, *node.shape), node.dtype, attribute)
    return tuple(Write(moved(target), moved(value)) for target, value in graph)


def distinct_rows(graph: Graph) -> int:
    """Return a number of rows that none of the graph's sizes is a multiple of."""
    sizes = {
        size for node in nodes_of(graph) for view in (node.whole, *node.args) for size in view.shape
    }
    primes = (n for n in count(5, 2) if all(n % factor for factor in range(3, n)))
    return next(n for n in primes if all(size % n for size in sizes))


def mixes_rows(graph: Graph, rows: int, names: Collection[str]) -> bool:
    """Return whether a graph reduces across these arrays' `distinct_rows`, or takes only some."""
    batched = set()
    for node in nodes_of(graph):
        args = [arg for arg in node.args if arg.node in batched]
        if args or (node.op == "input" and node.attribute in names):
            batched.add(node)
        for arg in args:
            moving = [size if stride else 1 for size, stride in zip(*arg[1:3], strict=True)]
            is_reduced = node.op in REDUCTIONS or node.op == "gather"
            if math.prod(moving[: len(node.shape)] if is_reduced else moving) % rows:
                return True
    return False
