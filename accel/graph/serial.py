"""Serialises a graph. The reader checks every shape and reach, since a backend checks none."""

import math
import zlib
from typing import Any

import msgpack
import numpy as np

from rollcast.accel.graph.ir import (
    COMPARISONS,
    ELEMENTWISE,
    FLOAT_FUNCTIONS,
    REDUCTIONS,
    Graph,
    Node,
    View,
    Write,
    nodes_of,
    tidy,
)

DTYPES = {"bool", "float32", "float64"}
DTYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_MAX_AXES = 32
_MAX_BYTES = 1 << 28
_MAX_ELEMENTS = 1 << 40


def to_bytes(graph: Graph) -> bytes:
    """Serialise a graph, so that like graphs give equal bytes. A `call` cannot be read back."""
    numbers = {node: number for number, node in enumerate(nodes_of(graph))}

    def listed(views: tuple[View, ...]) -> list[Any]:
        return [(numbers[view.node], *view[1:]) for view in views]

    nodes = [(x.op, listed(x.args), x.shape, x.dtype, x.attribute) for x in numbers]
    return zlib.compress(msgpack.packb([nodes, list(map(listed, graph))], default=lambda _: None))


def from_bytes(data: bytes) -> Graph:
    """Return the graph. Raise ValueError unless running it stays within its arrays."""
    nodes: list[Node] = []

    def view_of(number: int, *place: Any) -> View:
        _require(0 <= number < len(nodes), "a view is of a later node")
        return _checked_view(nodes[number], *place)

    try:
        unpacked = zlib.decompressobj().decompress(data, _MAX_BYTES)
        listed, writes = msgpack.unpackb(unpacked, use_list=False)
        for op, args, shape, dtype, attribute in listed:
            _require(dtype in DTYPES and _is_shape(shape), f"a {op!r:.40} has no such type")
            nodes.append(Node(op, tuple(view_of(*arg) for arg in args), shape, dtype, attribute))
            _require(_fits_its_arguments(nodes[-1]), f"a {op!r:.40} does not fit its arguments")
        graph = tuple(Write(view_of(*target), view_of(*value)) for target, value in writes)
    except (TypeError, LookupError, ArithmeticError, zlib.error, msgpack.UnpackException) as error:
        raise ValueError(f"The graph is damaged: {error}") from None
    names = [node.attribute for node in nodes if node.op == "input"]
    _require(len(set(names)) == len(names), "two arrays have one name")
    for target, value in graph:
        fits = (target.shape, target.dtype) == (value.shape, value.dtype)
        _require(
            fits and target.node.op == "input" and _moves(target), "a write does not fit its array"
        )
    return graph


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(f"The graph is damaged: {problem}")


def _is_shape(shape: Any) -> bool:
    sizes_fit = type(shape) is tuple and all(type(size) is int and size > 0 for size in shape)
    return sizes_fit and len(shape) <= _MAX_AXES and math.prod(shape) <= _MAX_ELEMENTS


def _moves(place: View) -> bool:
    """Return whether each axis of a place to write to leads to other elements."""
    return all(step or size == 1 for size, step in zip(place.shape, place.strides, strict=True))


def _checked_view(node: Node, shape: Any, strides: Any, offset: Any) -> View:
    is_listed = _is_shape(shape) and all(type(x) is int for x in (*strides, offset))
    _require(is_listed and len(shape) == len(strides), "a view is not one")
    view = View(node, shape, tidy(shape, tuple(strides)), offset)
    _require(view.span[0] >= 0 and view.span[1] <= node.size, "a view reaches past its node")
    return view


def _fits_its_arguments(node: Node) -> bool:
    op = node.op
    rank = len(node.shape)
    shapes = [arg.shape for arg in node.args]
    dtypes = [arg.dtype for arg in node.args]
    if op in ELEMENTWISE:
        is_typed = op != "where" or dtypes.pop(0) == "bool"
        result = "bool" if op in COMPARISONS else node.dtype if op == "cast" else dtypes[0]
        if op in (*FLOAT_FUNCTIONS, "pow", "and", "or", "xor", "shift"):
            is_typed = ("float" in result) == (op in FLOAT_FUNCTIONS or op == "pow")
        is_typed = is_typed and len(set(dtypes)) == 1 and node.dtype == result
        return is_typed and shapes == [node.shape] * ELEMENTWISE[op]
    if op in REDUCTIONS:
        is_alike = shapes == shapes[:1] * REDUCTIONS[op] and set(dtypes) == {node.dtype}
        return is_alike and shapes[0][:rank] == node.shape and len(shapes[0]) > rank
    if op == "gather":
        indexes = len(shapes[0]) - rank
        is_typed = indexes > 0 and dtypes == [node.dtype, *["int64"] * indexes]
        return is_typed and [shapes[0][:rank], *shapes[1:]] == [node.shape] * (indexes + 1)
    if op == "assemble":
        places = [_checked_view(node, *place) for place in node.attribute]
        is_placed = [x[1:] for x in places if _moves(x)] == list(node.attribute)
        return is_placed and [x.shape for x in places] == shapes and set(dtypes) == {node.dtype}
    if op == "conv":
        (count, inputs, *sides), (outputs, channels, *kernel), bias = shapes
        steps = zip(sides, kernel, node.attribute, strict=True)
        shape = count, outputs, *((side - size) // step + 1 for side, size, step in steps)
        is_typed = set(dtypes) == {node.dtype} and _is_shape(node.attribute) and rank == 4
        return is_typed and (node.shape, inputs, bias) == (shape, channels, (outputs,))
    attribute = node.attribute
    if op == "const":  # NumPy raises for an integer that does not fit
        is_number = type(attribute) is type(np.zeros((), node.dtype).item())
        return not (shapes or rank) and is_number and np.array(attribute, node.dtype).ndim == 0
    size = node.size * np.dtype(node.dtype).itemsize
    leaves = {
        "input": type(attribute) is str,
        "iota": "int" in node.dtype and node.size - 1 <= np.iinfo(node.dtype).max,
        "table": type(attribute) is bytes and len(attribute) == size,
    }
    return not shapes and leaves.get(op, False)
