"""Rules that turn ATen's products, reductions, indexing and windows into the graph's operations.

A rule gets the real result, for its shape and type, and then the operation's own arguments with
each tensor as a view. It may keep reduced axes, or leave its result to be broadcast. Scattering and
sorting compare every pair, which suits the short axes that they are used on, and is deterministic.
"""

import math
from collections.abc import Callable
from functools import partial
from functools import reduce as fold
from typing import Any

from rollcast.accel.graph import build
from rollcast.accel.graph.build import apply, cast, const, matmul, positions, reduce
from rollcast.accel.graph.ir import Node, Shape, View
from rollcast.accel.graph.pointwise import add, div, eq, exp, le, log, lt, mul, ne, sqrt, sub, where
from rollcast.accel.graph.storages import dtype_of

_MAX_PAIRS = 1 << 26


def _axes(x: View, dim: Any) -> list[int]:
    """Return the axes that `dim` names. None or an empty list is all of them."""
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return [axis % len(x.shape) for axis in dims if x.shape]


def _last(x: View, dim: int) -> View:
    (axis,) = _axes(x, dim)
    return x.permute([*(n for n in range(len(x.shape)) if n != axis), axis])


def _from_last(x: View, dim: int) -> View:
    order = list(range(len(x.shape) - 1))
    order.insert(dim % len(x.shape), len(order))
    return x.permute(order)


def _pairs(x: View) -> View:
    if x.size > _MAX_PAIRS:
        raise NotImplementedError("it scatters or sorts along too long an axis")
    return x


def _reduction(op: str, out: Any, x: View, dim: Any = None, *_: Any, **__: Any) -> View:
    return reduce(op, [cast(x, dtype_of(out))], _axes(x, dim))


def _mean(x: View, dim: Any, correction: float = 0) -> View:
    axes = _axes(x, dim)
    return div(reduce("sum", [x], axes), max(0, build.size_of(x.shape, axes) - correction))


def _variance(_: Any, x: View, dim: Any = None, correction: Any = None, **__: Any) -> View:
    centred = sub(x, _mean(x, dim))
    return _mean(mul(centred, centred), dim, 1 if correction is None else correction)


def _norm(out: Any, x: View, ord: float = 2, dim: Any = None, *_: Any, **__: Any) -> View:
    x = cast(x, dtype_of(out))
    if ord == 2:
        return sqrt(reduce("sum", [mul(x, x)], _axes(x, dim)))
    if ord not in (1, math.inf):
        raise NotImplementedError(f"it is of order {ord}")
    return reduce("sum" if ord == 1 else "amax", [apply("abs", x)], _axes(x, dim))


def _layer_norm(_: Any, x: View, shape: Shape, weight: Any, bias: Any, eps: float) -> Any:
    axes = range(-len(shape), 0)
    mean = _mean(x, axes)
    scale = div(1, sqrt(add(_variance(_, x, axes, 0), eps)))
    return add(mul(mul(sub(x, mean), scale), weight or 1), bias or 0), mean, scale


def _layer_norm_backward(
    _: Any, d_y: View, x: View, shape: Shape, mean: View, scale: View, weight: Any, *__: Any
) -> Any:
    axes = range(-len(shape), 0)
    rows = range(len(x.shape) - len(shape))
    normal = mul(sub(x, mean), scale)
    d = mul(d_y, weight or 1)
    d_x = mul(sub(sub(d, _mean(d, axes)), mul(normal, _mean(mul(d, normal), axes))), scale)
    return d_x, reduce("sum", [mul(d_y, normal)], rows), reduce("sum", [d_y], rows)


def _truth(op: str, _: Any, x: View, dim: Any = None, *__: Any) -> View:
    return reduce(op, [cast(x, "bool")], [] if dim == [] else _axes(x, dim))


def _arg_extreme(op: str, _: Any, x: View, dim: int | None = None, *__: Any) -> View:
    x = x.reshape((x.size,)) if dim is None or not x.shape else x
    return build.arg_extreme(op, x, (dim or 0) % len(x.shape))


def _extreme(op: str, out: Any, x: View, dim: int | None = None, *_: Any) -> Any:
    values = reduce(op, [x], _axes(x, dim))
    return values if dim is None else (values, _arg_extreme(op, out, x, dim))


def _log_softmax(_: Any, x: View, dim: int, *__: Any) -> View:
    shifted = sub(x, reduce("amax", [x], [dim]))
    return sub(shifted, log(reduce("sum", [exp(shifted)], [dim])))


def _softmax(_: Any, x: View, dim: int, *__: Any) -> View:
    powers = exp(sub(x, reduce("amax", [x], [dim])))
    return mul(powers, div(1, reduce("sum", [powers], [dim])))


def _logsumexp(out: Any, x: View, dim: Any, *_: Any) -> View:
    x = cast(x, dtype_of(out))
    most = reduce("amax", [x], _axes(x, dim))
    most = where(eq(apply("abs", most), math.inf), 0, most)
    return add(log(reduce("sum", [exp(sub(x, most))], _axes(x, dim))), most)


def _cumsum(out: Any, x: View, dim: int, **_: Any) -> View:
    x = _last(cast(x, dtype_of(out)), dim)
    size = x.shape[-1]
    square = size, size
    is_before = le(positions(square, 1, "int32"), positions(square, 0, "int32"))
    terms = _pairs(where(is_before, x.insert(len(x.shape) - 1, size), 0))
    return _from_last(reduce("sum", [terms], [-1]).permute(range(len(x.shape))), dim)


def _cumprod(out: Any, x: View, dim: int, **_: Any) -> View:
    """Return the cumulative product, by doubling the run that each element covers at each step."""
    x = _last(cast(x, dtype_of(out)), dim)
    for level in range((x.shape[-1] - 1).bit_length()):
        x = mul(x, build.pad(x, [(1 << level, -1 << level)], 1))
    return _from_last(x, dim)


def _prod(out: Any, x: View, dim: int | None = None, *_: Any, **__: Any) -> View:
    x = x.reshape((x.size,)) if dim is None else _last(x, dim)
    return _cumprod(out, x, -1).narrow(len(x.shape) - 1, x.shape[-1] - 1, 1)


def _sorted(x: View, count: int, dim: int, descending: bool) -> tuple[View, View]:
    """Return the first `count` sorted values and their indexes, by counting each element's rank."""
    x = _last(x, dim)
    *outer, size = x.shape
    other = x.insert(len(outer), size)
    own = x.insert(len(outer) + 1, size)
    is_earlier = lt(positions((size, size), 1, "int32"), positions((size, size), 0, "int32"))
    low, high = (own, other) if descending else (other, own)
    is_ahead = where(is_earlier, le(low, high), lt(low, high))
    is_ahead = _pairs(where(ne(high, high), apply("or", is_earlier, eq(low, low)), is_ahead))
    rank = reduce("sum", [cast(is_ahead, "int32")], [-1]).permute(range(len(x.shape)))
    is_here = eq(rank.insert(len(outer), count), positions((count, size), 0, "int32"))
    results = (
        reduce("sum", [where(is_here, source, 0)], [-1]).permute(range(len(x.shape)))
        for source in (x.insert(len(outer), count), positions((size,), 0, "int32"))
    )
    values, indexes = (_from_last(result, dim) for result in results)
    return values, indexes


def _gather(_: Any, x: View, dim: int, index: View, **__: Any) -> View:
    (axis,) = _axes(x, dim)
    strides = [x.strides[n] * (n != axis and size > 1) for n, size in enumerate(index.shape)]
    source = View(x.node, (*index.shape, x.shape[axis]), (*strides, x.strides[axis]), x.offset)
    return build.gather(source, [index])


def _indexing(
    x: View, indices: list[Any], checks: bool = False
) -> tuple[list[int], list[View], int]:
    """Return the indexed axes, the broadcast indexes, and where their axes go in the result."""
    axes = [axis for axis, index in enumerate(indices) if index]
    indexes = []
    for axis in axes:
        index = indices[axis]
        if index.node.op != "iota":
            index = where(lt(index, 0), add(index, x.shape[axis]), index)
        indexes.append(build.checked(index, x.shape[axis]) if checks else index)
    shape = fold(add, indexes).shape
    at = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return axes, [index.expand(shape) for index in indexes], at


def _take(x: View, axes: list[int], indexes: list[View], at: int) -> View:
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    sizes = [x.shape[axis] for axis in others]
    rank = len(indexes[0].shape)
    source = x.permute(others + axes).insert(at, *indexes[0].shape)
    indexes = [index.insert(rank, *sizes[at:]).insert(0, *sizes[:at]) for index in indexes]
    return build.gather(source, indexes)


def _put(x: View, is_here: View, values: View, axes: list[int], accumulates: bool) -> View:
    """Combine into `x` the values that are flagged along some last axes. The last flagged wins."""
    _pairs(is_here)
    kept = range(len(x.shape))
    if accumulates:
        return add(x, reduce("sum", [where(is_here, values, 0)], axes).permute(kept))
    shape = (*is_here.shape[: len(x.shape)], build.size_of(is_here.shape, axes))
    numbers = positions(shape, len(x.shape), "int32")
    values = values.expand(is_here.shape).reshape(shape)
    last = reduce("amax", [where(is_here.reshape(shape), numbers, -1)], [-1])
    chosen = reduce("sum", [where(eq(numbers, last), values, 0)], [-1])
    return where(lt(last.permute(kept), 0), x, chosen.permute(kept))


def _scatter(accumulates: bool, _: Any, x: View, dim: int, index: View, source: Any) -> View:
    (axis,) = _axes(x, dim)
    if any(n != axis and size != x.shape[n] for n, size in enumerate(index.shape)):
        raise NotImplementedError("its index is smaller than the tensor")
    source = source if isinstance(source, View) else const(source, x.dtype, index.shape)
    for n, size in enumerate(index.shape):
        source = source.narrow(n, 0, size)
    index = build.checked(index, x.shape[axis])
    index, source = (_last(y, axis).insert(axis, x.shape[axis]) for y in (index, source))
    is_here = eq(index, positions(index.shape, axis))
    return _put(x, is_here, source, [-1], accumulates)


def _masked_put(x: View, indices: list[Any], value: View, accumulates: bool) -> View:
    if len(indices) > 1 or value.size > 1 or accumulates:
        raise NotImplementedError("only a single number can be put through a mask")
    mask = cast(indices[0], "bool")
    mask = mask.insert(len(mask.shape), *x.shape[len(mask.shape) :])
    return where(mask, cast(value.reshape(()), x.dtype), x)


def _index_put(
    _: Any, x: View, indices: list[Any], values: View, accumulate: bool = False, *__: Any
) -> View:
    if any(index and index.dtype in ("bool", "uint8") for index in indices):
        return _masked_put(x, indices, values, accumulate)
    axes, indexes, at = _indexing(x, indices, checks=True)
    sizes = [size for axis, size in enumerate(x.shape) if axis not in axes]
    own = indexes[0].shape
    rank = len(sizes) + len(own)
    values = cast(values, x.dtype)
    values = values.permute(range(max(0, len(values.shape) - rank), len(values.shape)))
    values = values.expand((*sizes[:at], *own, *sizes[at:]))
    values = values.permute([*range(at), *range(at + len(own), rank), *range(at, at + len(own))])
    for axis in axes:
        values = values.insert(axis, x.shape[axis])
    operands = [values, *(index.expand(values.shape) for index in indexes)]
    is_by_row = indexes[0].node.op == "iota" and indexes[0][1:] == ((x.shape[axes[0]],), (1,), 0)
    if is_by_row and len(axes) > 1:  # as in x[arange(n), action], each row has one element
        order = [len(x.shape) if n == axes[0] else n for n in range(len(x.shape))]
        operands = [y.permute(order).insert(len(x.shape), 1) for y in operands]
        del operands[1], axes[0]
    values, *indexes = operands
    matches = (eq(i, positions(i.shape, axis)) for axis, i in zip(axes, indexes, strict=True))
    reduced = list(range(len(x.shape), len(values.shape)))
    return _put(x, fold(partial(apply, "and"), matches), values, reduced, accumulate)


def _placed(sizes: Shape, x: View, dim: int, start: int, step: int = 1) -> View:
    """Return zeros of these sizes, with `x` along an axis from `start`."""
    frame = build.frame(tuple(sizes))
    start = max(0, start + sizes[dim] * (start < 0))
    place = frame.narrow(dim % len(sizes), start, x.shape[dim], step)
    return build.assemble(frame.shape, x.dtype, [(frame, const(0, x.dtype)), (place, x)])


def _concatenate(out: Any, parts: list[View], dim: int = 0) -> View:
    return build.concatenate([x for x in parts if x.size], dim % out.ndim, dtype_of(out))


def _repeat(_: Any, x: View, counts: list[int]) -> View:
    x = x.expand((*[1] * (len(counts) - len(x.shape)), *x.shape))
    for axis, count in enumerate(counts):
        x = x.insert(2 * axis, count)
    return x


def _flip(_: Any, x: View, dims: list[int]) -> View:
    for axis in dims and _axes(x, dims):
        x = x.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def _triangle(is_upper: bool, _: Any, x: View, diagonal: int = 0) -> View:
    pair = add(positions(x.shape[-2:], 0), diagonal), positions(x.shape[-2:], 1)
    return where(le(*pair) if is_upper else le(*pair[::-1]), x, 0)


def _plus_product(_: Any, bias: View, a: View, b: View, beta: Any = 1, alpha: Any = 1) -> View:
    product = mul(matmul(a, b), alpha)
    return add(product, mul(bias, beta)) if beta else product


def _as_images(x: View, weight: View, stride: Any, padding: Any, *options: Any) -> Any:
    """Return the padded images, the weight and the stride, with two axes of pixels."""
    dilation, is_transposed, _, groups = options[:4]
    if set(dilation) != {1} or is_transposed or groups != 1 or len(x.shape) > 4:
        raise NotImplementedError("it is dilated, transposed, grouped or in three dimensions")
    stride, padding = (list(y) * ((len(x.shape) - 2) // len(y)) for y in (stride, padding))
    x = build.pad(x, [(n, n) for n in padding])
    if len(x.shape) == 3:
        return x.insert(2, 1), weight.insert(2, 1), (1, *stride)
    return x, weight, tuple(stride)


def _convolution(out: Any, x: View, weight: View, bias: View | None, *options: Any) -> View:
    x, weight, stride = _as_images(x, weight, *options)
    bias = bias or const(0, x.dtype, weight.shape[:1])
    shape = (*out.shape[:2], *(1, *out.shape[2:])[-2:])
    return Node("conv", (x, weight, bias), shape, x.dtype, stride).whole


def _convolution_backward(_: Any, d_y: View, x: View, weight: View, __: Any, *options: Any) -> Any:
    padded, weight, stride = _as_images(x, weight, *options)
    d_y = d_y.insert(2, 1) if len(x.shape) == 3 else d_y
    d_x = Node("conv_input_grad", (d_y, weight), padded.shape, x.dtype, stride).whole
    extra = [a - b for a, b in zip(padded.shape[::-1], x.shape[:1:-1], strict=False)][::-1]
    return (
        build.pad(d_x, [(-n // 2, -n // 2) for n in extra]),
        Node("conv_weight_grad", (d_y, padded), weight.shape, x.dtype, stride).whole,
        reduce("sum", [d_y], [0, 2, 3]),
    )


def _pooling(kernel: Any, stride: Any = (), padding: Any = (0,), *options: Any) -> list[Shape]:
    if options and (set(options[0]) != {1} or any(options[1:2])):
        raise NotImplementedError("it is dilated, or has ceil_mode")
    return [tuple(x) * (2 // len(x)) for x in (kernel, stride or kernel, padding)]


def _max_pool(_: Any, x: View, *options: Any) -> tuple[View, View]:
    kernel, stride, padding = _pooling(*options)
    margins = [(n, n) for n in padding]
    windows = build.windows(build.pad(x, margins, -math.inf), kernel, stride)
    values = reduce("amax", [windows], [-2, -1])
    pixels = math.prod(x.shape[-2:])
    numbers = build.pad(positions((pixels,), 0, "int32").reshape(x.shape[-2:]), margins, pixels)
    numbers = where(eq(windows, values), build.windows(numbers, kernel, stride), pixels)
    return values, reduce("amin", [numbers], [-2, -1])


def _covering(y: View, sides: Shape, blank: int, *options: Any) -> View:
    """Return, for each pixel, the pooled values of the windows that might cover it."""
    kernel, stride, padding = _pooling(*options)
    sizes = zip(sides, y.shape[-2:], kernel, stride, padding, strict=True)
    margins = [(k - 1 - p, n + p - (m - 1) * s - 1) for n, m, k, s, p in sizes]
    return build.windows(build.pad(y, margins, blank, stride), kernel, (1, 1))


def _max_pool_backward(_: Any, d_y: View, x: View, *options: Any) -> View:
    sides = x.shape[-2:]
    chosen = _covering(cast(options[-1], "int32"), sides, -1, *options[:-1])
    numbers = positions((math.prod(sides),), 0, "int32").reshape((*sides, 1, 1))
    d_y = _covering(d_y, sides, 0, *options[:-1])
    return reduce("sum", [where(eq(chosen, numbers), d_y, 0)], [-2, -1])


def _average_pool(_: Any, x: View, *options: Any) -> View:
    kernel, stride, padding = _pooling(*options[:3])
    if options[3:] != (False, True, None)[: len(options[3:])]:
        raise NotImplementedError("it has ceil_mode, or a divisor other than the window's size")
    return _mean(build.windows(build.pad(x, [(n, n) for n in padding]), kernel, stride), [-2, -1])


def _nll_loss(_: Any, x: View, target: View, weight: Any, reduction: int, ignored: int) -> Any:
    counts = ne(target, ignored)
    target = where(counts, target, 0)
    weights = where(counts, _take(weight, [0], [target], 0), 0) if weight else cast(counts, x.dtype)
    losses = where(counts, mul(build.gather(x, [target]), mul(weights, -1)), 0)
    total, total_weight = (reduce("sum", [y], _axes(y, None)) for y in (losses, weights))
    return [losses, div(total, total_weight), total][reduction], total_weight


def _huber_loss(out: Any, x: View, y: View, reduction: int = 1, delta: float = 1.0) -> View:
    error = sub(_typed(out, x), _typed(out, y))
    within = apply("min", apply("max", error, -delta), delta)
    losses = mul(within, sub(error, mul(within, 0.5)))
    return [losses, _mean(losses, None), reduce("sum", [losses], _axes(losses, None))][reduction]


def _typed(out: Any, x: Any) -> View:
    return cast(x, dtype_of(out))


def _arange(out: Any, *_: Any, **__: Any) -> View:
    start = out[0].item()
    if out.is_floating_point() or start < 0 or out[-1].item() != start + len(out) - 1:
        return build.table(out.numpy())
    return positions((start + len(out),), 0, dtype_of(out)).narrow(0, start, len(out))


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("clone", "_to_copy", "convert_element_type"), lambda _, x, *__, **___: x),
    **dict.fromkeys(("copy", "copy_to", "fill"), lambda out, _, x, *__: _typed(out, x)),
    "zero": lambda out, _: _typed(out, 0),
    "arange": _arange,
    "where": lambda out, flag, a, b: where(cast(flag, "bool"), _typed(out, a), _typed(out, b)),
    "masked_fill": lambda out, x, flag, value: where(flag, _typed(out, value), x),
    "cat": _concatenate,
    "stack": lambda y, xs, dim=0: _concatenate(y, [x.insert(dim % y.ndim, 1) for x in xs], dim),
    "repeat": _repeat,
    "flip": _flip,
    "triu": partial(_triangle, True),
    "tril": partial(_triangle, False),
    "constant_pad_nd": lambda _, x, margins, value=0: build.pad(
        x, list(zip(margins[::2], margins[1::2], strict=True))[::-1], value
    ),
    "slice_backward": lambda _, x, sizes, dim, start, __, step: _placed(sizes, x, dim, start, step),
    "select_backward": lambda _, x, sizes, dim, index: _placed(
        sizes, x.insert(dim % len(sizes), 1), dim, index
    ),
    **dict.fromkeys(("mm", "bmm"), lambda _, a, b: matmul(a, b)),
    **dict.fromkeys(("addmm", "baddbmm"), _plus_product),
    **dict.fromkeys(("mv", "dot"), lambda _, a, b: reduce("dot", [a, b.expand(a.shape)], [-1])),
    **{name: partial(_reduction, name) for name in ("sum", "amax", "amin")},
    "any": partial(_truth, "amax"),
    "all": partial(_truth, "amin"),
    "prod": _prod,
    "cumprod": _cumprod,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "mean": lambda out, x, dim=None, *_, **__: _mean(_typed(out, x), dim),
    "var": _variance,
    "std": lambda *arguments, **options: sqrt(_variance(*arguments, **options)),
    "var_mean": lambda out, x, dim=None, **y: (_variance(out, x, dim, **y), _mean(x, dim)),
    **dict.fromkeys(("linalg_vector_norm", "norm"), _norm),
    **{name: partial(_extreme, f"a{name}") for name in ("max", "min")},
    **{f"arg{name}": partial(_arg_extreme, f"a{name}") for name in ("max", "min")},
    "_log_softmax": _log_softmax,
    "_softmax": _softmax,
    "_log_softmax_backward_data": lambda _, d, y, dim, __: sub(
        d, mul(exp(y), reduce("sum", [d], [dim]))
    ),
    "_softmax_backward_data": lambda _, d, y, dim, __: mul(
        y, sub(d, reduce("sum", [mul(d, y)], [dim]))
    ),
    "logsumexp": _logsumexp,
    "cumsum": _cumsum,
    "sort": lambda _, x, dim=-1, descending=False, **__: _sorted(x, x.shape[dim], dim, descending),
    "topk": lambda _, x, k, dim=-1, largest=True, *__: _sorted(x, k, dim, largest),
    "gather": _gather,
    **dict.fromkeys(("index", "_unsafe_index"), lambda _, x, at: _take(x, *_indexing(x, at))),
    "index_select": lambda _, x, dim, index: _take(x, _axes(x, dim), [index], dim % len(x.shape)),
    "embedding": lambda _, weight, index, *__: _take(weight, [0], [index], 0),
    "scatter": partial(_scatter, False),
    "scatter_add": partial(_scatter, True),
    **dict.fromkeys(("index_put", "_index_put_impl", "_unsafe_index_put"), _index_put),
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "max_pool2d_with_indices": _max_pool,
    "max_pool2d_with_indices_backward": _max_pool_backward,
    "avg_pool2d": _average_pool,
    "avg_pool2d_backward": lambda _, d, x, *options: _mean(
        _covering(d, x.shape[-2:], 0, *options[:3]), [-2, -1]
    ),
    "nll_loss_forward": _nll_loss,
    "huber_loss": _huber_loss,
}
