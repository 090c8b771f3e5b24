"""Builds nodes from views, with broadcasting. A number takes the type of the view beside it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rollcast.accel.graph.ir import COMPARISONS, Node, Shape, View, row_major

_FOLDED: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_FOLDED |= {"neg": np.negative, "cast": np.asarray}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


def const(value: Any, dtype: str, shape: Shape = ()) -> View:
    with np.errstate(all="ignore"):
        number = np.array(value).astype(dtype).item() if dtype in np.sctypeDict else value
    return Node("const", (), (), dtype, number).whole.expand(shape)


def table(array: np.ndarray) -> View:
    if array.size == 1:
        return const(array.item(), array.dtype.name, array.shape)
    return Node("table", (), array.shape, array.dtype.name, array.tobytes()).whole


def positions(shape: Shape, axis: int, dtype: str = "int64") -> View:
    """Return each element's index along an axis."""
    strides = tuple(int(n == axis and shape[axis] > 1) for n in range(len(shape)))
    return View(Node("iota", (), (shape[axis],), dtype), shape, strides, 0)


def apply(op: str, *operands: Any, dtype: str | None = None) -> View:
    """Return an elementwise operation. Along an axis where nothing varies, it is computed once."""
    kind = next(x for x in operands[op == "where" :] if isinstance(x, View)).dtype
    args = [x if isinstance(x, View) else const(x, kind) for x in operands]
    dtype = dtype or ("bool" if op in COMPARISONS else kind)
    shape = args[0].shape
    if any(arg.shape != shape for arg in args):
        shape = np.broadcast_shapes(*(arg.shape for arg in args))
        args = [arg.expand(shape) for arg in args]
    values = [arg.node.attribute for arg in args if arg.node.op == "const"]
    if len(values) == len(args) and (op in _FOLDED or (op == "div" and "float" in kind)):
        with np.errstate(all="ignore"):
            return const(_FOLDED.get(op, np.divide)(*np.array(values, kind)), dtype, shape)
    if args[-1].node.op == "const" and values[-1] == _NEUTRAL.get(op):
        return args[0]
    axes = [axis for axis in range(len(shape)) if any(arg.strides[axis] for arg in args)]
    if len(axes) < len(shape):
        args = [arg.permute(axes) for arg in args]
    return _spread(Node(op, tuple(args), args[0].shape, dtype), axes, shape)


def cast(x: View | float, dtype: str) -> View:
    if not isinstance(x, View):
        return const(x, dtype)
    return x if x.dtype == dtype else apply("cast", x, dtype=dtype)


def reduce(op: str, operands: Sequence[View], axes: Iterable[int]) -> View:
    """Reduce operands of one shape along these axes, which stay with a size of 1."""
    shape = operands[0].shape
    reduced = sorted(axis for axis in {x % len(shape) for x in axes if shape} if shape[axis] > 1)
    if not reduced:
        return apply("mul", *operands) if op == "dot" else operands[0]
    kept = [axis for axis, size in enumerate(shape) if size > 1 and axis not in reduced]
    args = tuple(x.permute(kept + reduced) for x in operands)
    node = Node(op, args, args[0].shape[: len(kept)], operands[0].dtype)
    return _spread(node, kept, tuple(n if axis in kept else 1 for axis, n in enumerate(shape)))


def matmul(a: View, b: View) -> View:
    """Return the product of [..., M, K] and [..., K, N]."""
    *batch, rows, depth = a.shape
    columns = b.shape[-1]
    if not depth:
        return const(0, a.dtype, (*batch, rows, columns))
    pair = a.insert(len(batch) + 2, columns), b.insert(len(batch), rows)
    return reduce("dot", pair, [-2]).reshape((*batch, rows, columns))


def gather(source: View, indexes: Sequence[View]) -> View:
    """Index the source's last axes. Its other axes are those of each index."""
    shape = indexes[0].shape
    for number, index in enumerate(indexes):
        axis = len(shape) + number
        if index.node.op == "iota" and index.span[1] <= source.shape[axis]:  # a mere view
            step = source.strides[axis]
            moved = [a + step * b for a, b in zip(source.strides, index.strides, strict=False)]
            strides = (*moved, *source.strides[len(shape) :])
            source = View(source.node, source.shape, strides, source.offset + step * index.offset)
            source = source.permute(n for n in range(len(strides)) if n != axis)
            others = [*indexes[:number], *indexes[number + 1 :]]
            return gather(source, others) if others else source
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    indexed = range(len(shape), len(source.shape))
    args = source.permute([*axes, *indexed]), *(cast(x, "int64").permute(axes) for x in indexes)
    return _spread(Node("gather", args, args[1].shape, source.dtype), axes, shape)


def checked(index: View, size: int) -> View:
    """Return the index, by way of a gather that fails if it is out of range."""
    return gather(positions((size,), 0).insert(0, *index.shape), [index])


def assemble(shape: Shape, dtype: str, pieces: Sequence[tuple[View, View]]) -> View:
    """Return an array with each value at its place, which is a view of `frame(shape)`."""
    pieces = [(place, value) for place, value in pieces if place.size]
    place, value = pieces[-1]
    if place.is_whole:
        return cast(value, dtype).reshape(shape)
    values = tuple(cast(value, dtype).expand(place.shape) for place, value in pieces)
    return Node("assemble", values, shape, dtype, tuple(place[1:] for place, _ in pieces)).whole


def frame(shape: Shape) -> View:
    """Return a view with no data, whose slices describe the places of an array's pieces."""
    return Node("input", (), shape, "").whole


def concatenate(parts: Sequence[View], axis: int, dtype: str) -> View:
    sizes = [part.shape[axis] for part in parts]
    shape = (*parts[0].shape[:axis], sum(sizes), *parts[0].shape[axis + 1 :])
    places = (frame(shape).narrow(axis, sum(sizes[:n]), size) for n, size in enumerate(sizes))
    return assemble(shape, dtype, list(zip(places, parts, strict=True)))


def pad(x: View, margins: Sequence[tuple[int, int]], value: Any = 0, steps: Shape = ()) -> View:
    """Add margins to the last axes, or cut negative ones. `steps` spreads the elements out."""
    first = len(x.shape) - len(margins)
    steps = steps or (1,) * len(margins)
    for axis, (before, after) in enumerate(margins, first):
        if max(-before, -after) > x.shape[axis]:
            raise NotImplementedError("it cuts off more than there is")
        x = x.narrow(axis, max(0, -before), x.shape[axis] + min(0, before) + min(0, after))
    margins = [(max(0, before), max(0, after)) for before, after in margins]
    sides = zip(x.shape[first:], margins, steps, strict=True)
    shape = (*x.shape[:first], *((n - 1) * step + 1 + sum(edge) for n, edge, step in sides))
    place = frame(shape)
    for axis, ((before, _), step) in enumerate(zip(margins, steps, strict=True), first):
        place = place.narrow(axis, before, x.shape[axis], step)
    return assemble(shape, x.dtype, [(frame(shape), const(value, x.dtype)), (place, x)])


def windows(x: View, kernel: Shape, stride: Shape) -> View:
    """Return the windows of the last axes, as [..., *positions, *kernel]."""
    first = len(x.shape) - len(kernel)
    sides = zip(x.shape[first:], kernel, stride, strict=True)
    for axis, (side, size, step) in enumerate(sides, first):
        inside = x.strides[axis] * (size > 1)
        x = x.narrow(axis, 0, (side - size) // step + 1, step)
        x = View(x.node, (*x.shape, size), (*x.strides, inside), x.offset)
    return x


def arg_extreme(op: str, x: View, axis: int) -> View:
    """Return the first index of the `amax` or `amin` along an axis, or of the first NaN."""
    found = apply("or", apply("eq", x, reduce(op, [x], [axis])), apply("ne", x, x))
    last = x.shape[axis] - 1
    index = apply("where", found, positions(x.shape, axis, "int32"), last)
    return cast(reduce("amin", [index], [axis]), "int64")


def _spread(node: Node, axes: Sequence[int], shape: Shape) -> View:
    """Return a view in which the node's axes are these of `shape`."""
    if len(axes) == len(shape):
        return node.whole
    strides = dict(zip(axes, row_major(node.shape), strict=True))
    return View(node, shape, tuple(strides.get(axis, 0) for axis in range(len(shape))), 0)


def size_of(shape: Shape, axes: Iterable[int]) -> int:
    return math.prod(shape[axis] for axis in axes if shape)
