"""What each of ATen's elementwise operations means, in the graph's few operations.

A rule gets the operation's own arguments, with each tensor as a view of the type to compute in.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from rollcast.accel.graph.build import apply, cast
from rollcast.accel.graph.ir import FLOAT_FUNCTIONS, View

add, sub, mul, div, neg, where, lt, le, eq, ne, exp, log, sqrt, floor, maximum, minimum = (
    partial(apply, op)
    for op in (
        *("add", "sub", "mul", "div", "neg", "where", "lt", "le", "eq", "ne"),
        *("exp", "log", "sqrt", "floor", "max", "min"),
    )
)
absolute = partial(apply, "abs")

_ERF_SCALE = 0.3275911
_ERF_SERIES = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0
"""Abramowitz and Stegun's 7.1.26, which is within 1.5e-7."""


def _scaled(x: Any, factor: Any) -> Any:
    return mul(x, factor) if isinstance(x, View) else x * factor


def _polynomial(coefficients: tuple[float, ...], x: View) -> View:
    return reduce(lambda total, c: add(mul(x, total), c), coefficients)  # type: ignore


def _clamp(x: View, min: Any = None, max: Any = None) -> View:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _pow(x: View, power: Any) -> View:
    if isinstance(power, View) or power not in (0, 0.5, 1, 2, 3, 4, -0.5, -1, -2):
        return cast(apply("pow", *_floats(x, power)), x.dtype)
    if power <= 0:
        return div(1, _pow(x, -power)) if power else where(eq(x, x), cast(eq(x, x), x.dtype), 1)
    return sqrt(x) if power == 0.5 else reduce(mul, [x] * int(power))


def _floats(*operands: Any) -> list[Any]:
    is_integer = "float" not in operands[0].dtype
    return [cast(x, "float64") if is_integer and isinstance(x, View) else x for x in operands]


def _divide(a: View, b: Any, rounding_mode: str | None = None) -> View:
    quotient = div(a, b)
    if rounding_mode is None:
        return quotient
    if "float" in a.dtype:
        return floor(quotient) if rounding_mode == "floor" else _truncate(quotient)
    if rounding_mode == "trunc":
        return quotient
    rest = sub(a, mul(quotient, b))
    is_high = apply("and", ne(rest, 0), lt(apply("xor", rest, b), 0))
    return sub(quotient, cast(is_high, a.dtype))


def _truncate(x: View) -> View:
    return where(lt(x, 0), neg(floor(neg(x))), floor(x))


def _round(x: View) -> View:
    """Round halves to even."""
    low = floor(x)
    rest = sub(x, low)
    is_odd = ne(mul(floor(mul(low, 0.5)), 2), low)
    return add(low, cast(where(eq(rest, 0.5), is_odd, lt(0.5, rest)), x.dtype))


def _sign(x: View) -> View:
    return sub(cast(lt(0, x), x.dtype), cast(lt(x, 0), x.dtype))


def _sigmoid(x: View) -> View:
    return div(1, add(exp(neg(x)), 1))


def _log1p(x: View) -> View:
    return where(lt(absolute(x), 0.02), _polynomial((-1 / 4, 1 / 3, -0.5, 1, 0), x), log(add(x, 1)))


def _expm1(x: View) -> View:
    return where(lt(absolute(x), 0.05), _polynomial((1 / 24, 1 / 6, 0.5, 1, 0), x), sub(exp(x), 1))


def _erf(x: View) -> View:
    tail = _polynomial(_ERF_SERIES, div(1, add(mul(absolute(x), _ERF_SCALE), 1)))
    return mul(_sign(x), sub(1, mul(tail, exp(neg(mul(x, x))))))


def _softplus(x: View, beta: float = 1, threshold: float = 20) -> View:
    return where(lt(threshold, mul(x, beta)), x, div(_log1p(exp(mul(x, beta))), beta))


def _lerp(start: View, end: View, weight: Any) -> View:
    """Like torch's, it gives exactly `end` for a weight of 1."""
    gap = sub(end, start)
    low = add(start, mul(gap, weight))
    if not isinstance(weight, View):
        return low if weight < 0.5 else sub(end, mul(gap, 1 - weight))
    return where(lt(weight, 0.5), low, sub(end, mul(gap, sub(1, weight))))


def _nan_to_num(x: View, nan: Any = None, posinf: Any = None, neginf: Any = None) -> View:
    if "float" not in x.dtype:
        return x
    most = 3.4028234663852886e38 if x.dtype == "float32" else 1.7976931348623157e308
    x = where(eq(x, math.inf), most if posinf is None else posinf, x)
    x = where(eq(x, -math.inf), -most if neginf is None else neginf, x)
    return where(ne(x, x), nan or 0, x)


def _rectified(gradient: View, y: View, threshold: float) -> View:
    return where(le(y, threshold), 0, gradient) if threshold else apply("relu_grad", gradient, y)


ARITHMETIC: dict[str, Callable[..., View]] = {
    **{name: partial(apply, name) for name in (*FLOAT_FUNCTIONS, "neg", "abs", "relu", "mul")},
    **{f"bitwise_{name}": partial(apply, name) for name in ("and", "or", "xor")},
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), partial(apply, "shift")),
    "bitwise_not": lambda x: apply("xor", x, -1),
    "add": lambda a, b, alpha=1: add(a, _scaled(b, alpha)),
    "sub": lambda a, b, alpha=1: sub(a, _scaled(b, alpha)),
    "rsub": lambda a, b, alpha=1: sub(b, mul(a, alpha)),
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": lambda a, b: sub(a, mul(_divide(a, b, "floor"), b)),
    "fmod": lambda a, b: sub(a, mul(_divide(a, b, "trunc"), b)),
    "addcmul": lambda x, a, b, value=1: add(x, mul(mul(a, value), b)),
    "addcdiv": lambda x, a, b, value=1: add(x, div(mul(a, value), b)),
    "reciprocal": partial(div, 1),
    "rsqrt": partial(_pow, power=-0.5),
    "pow": _pow,
    "maximum": maximum,
    "minimum": minimum,
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "lerp": _lerp,
    "ceil": lambda x: neg(floor(neg(x))),
    "trunc": _truncate,
    "round": _round,
    "sign": _sign,
    "sgn": _sign,
    "copysign": lambda a, b: where(lt(b, 0), neg(absolute(a)), absolute(a)),
    "nan_to_num": _nan_to_num,
    "log1p": _log1p,
    "expm1": _expm1,
    "log2": lambda x: div(log(x), math.log(2)),
    "log10": lambda x: div(log(x), math.log(10)),
    "xlogy": lambda a, b: where(eq(a, 0), 0, mul(a, log(b))),
    "atanh": lambda x: mul(sub(_log1p(x), _log1p(neg(x))), 0.5),
    "cosh": lambda x: mul(add(exp(x), exp(neg(x))), 0.5),
    "sinh": lambda x: mul(sub(_expm1(x), _expm1(neg(x))), 0.5),
    "erf": _erf,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "sigmoid_backward": lambda gradient, y: mul(gradient, mul(y, sub(1, y))),
    "tanh_backward": lambda gradient, y: mul(gradient, sub(1, mul(y, y))),
    "threshold_backward": _rectified,
}
"""These compute in the type of their result."""

PREDICATES: dict[str, Callable[..., View]] = {
    **{name: partial(apply, name) for name in ("lt", "le", "eq", "ne")},
    "gt": lambda a, b: lt(b, a),
    "ge": lambda a, b: le(b, a),
    "isnan": lambda x: ne(x, x),
    "isinf": lambda x: eq(absolute(cast(x, "float64")), math.inf),
    "logical_not": lambda x: eq(x, 0),
    **{
        f"logical_{name}": lambda a, b, op=name: apply(op, cast(a, "bool"), cast(b, "bool"))
        for name in ("and", "or", "xor")
    },
}
"""These compute in the type that their arguments promote to."""
