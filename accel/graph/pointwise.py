"""Rules that turn ATen's elementwise operations into the graph's operations.

A rule gets the operation's own arguments, with each tensor as a view of the type to compute in.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from rollcast.accel.graph.build import apply, cast, const
from rollcast.accel.graph.ir import FLOAT_FUNCTIONS, View

add, sub, mul, div, neg, where, lt, le, eq, ne, exp, log, sqrt, floor, maximum, minimum = (
    partial(apply, op)
    for op in (
        *("add", "sub", "mul", "div", "neg", "where", "lt", "le", "eq", "ne"),
        *("exp", "log", "sqrt", "floor", "max", "min"),
    )
)
absolute = partial(apply, "abs")
cos = partial(apply, "cos")

_ERF_SCALE = 0.3275911
_ERF_SERIES = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0
"""The coefficients of Abramowitz and Stegun's 7.1.26 for erf, which is within 1.5e-7."""
_STIRLING_SERIES = (
    (1 / 1260, 0, -1 / 360, 0, 1 / 12, math.log(2 * math.pi) / 2),
    (-1 / 252, 0, 1 / 120, 0, -1 / 12, -1 / 2, 0),
    (1 / 42, 0, -1 / 30, 0, 1 / 6, 1 / 2, 1, 0),
)


def _scaled(x: Any, factor: Any) -> Any:
    return mul(x, factor) if isinstance(x, View) else x * factor


def _polynomial(coefficients: tuple[float, ...], x: View) -> View:
    return reduce(lambda total, c: add(mul(x, total), c), coefficients)  # type: ignore


def _clamp(x: View, min: Any = None, max: Any = None) -> View:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _pow(x: View, power: Any) -> View:
    by_products = (0, 0.5, 1, 2, 3, 4, -0.5, -1, -2) if "float" in x.dtype else range(64)
    if isinstance(power, View) or power not in by_products:
        dtype = x.dtype if "float" in x.dtype else "float64"
        return apply("pow", cast(x, dtype), cast(power, dtype))
    if power <= 0:
        return div(1, _pow(x, -power)) if power else const(1, x.dtype)
    return sqrt(x) if power == 0.5 else reduce(mul, [x] * int(power))


def _divide(a: View, b: Any, rounding_mode: str | None = None) -> View:
    if rounding_mode == "floor":
        return _divmod(floor, a, b)[0]
    return _to_whole(_truncate, div(a, b)) if rounding_mode else div(a, b)


def _divmod(rounded: Callable[[View], View], a: View, b: Any) -> tuple[View, View]:
    """Return the quotient and remainder. Floats are widened, or 1 // 0.1 would round up to 10."""
    if "float" in a.dtype:
        a, b = (cast(cast(x, a.dtype), "float64") for x in (a, b))
    quotient = _to_whole(rounded, div(a, b))
    if rounded is floor and "float" not in a.dtype:
        rest = sub(a, mul(quotient, b))
        is_high = apply("and", ne(rest, 0), lt(apply("xor", rest, b), 0))
        quotient = sub(quotient, cast(is_high, a.dtype))
    return quotient, where(eq(quotient, 0), a, sub(a, mul(quotient, b)))


def _to_whole(rounded: Callable[[View], View], x: View) -> View:
    return rounded(x) if "float" in x.dtype else x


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


def _log_gamma(order: int, x: View) -> View:
    """Return log gamma or its first or second derivative, by Stirling's series at x + 6."""
    x = cast(x, "float64")
    z = where(lt(x, 0), sub(1, x), x)
    steps = [add(z, n) for n in range(6)]
    far = add(z, 6)
    series = _polynomial(_STIRLING_SERIES[order], div(1, far))
    angle = mul(sub(x, floor(x)), math.pi)
    mirror = div(math.pi, apply("sin", angle))
    if order == 0:
        value = add(sub(mul(sub(far, 0.5), log(far)), far), sub(series, log(reduce(mul, steps))))
        return where(lt(x, 0), sub(log(mirror), value), value)
    near = reduce(add, [_pow(step, -order) for step in steps])
    if order == 1:
        return sub(sub(add(log(far), series), near), where(lt(x, 0), mul(mirror, cos(angle)), 0))
    return where(lt(x, 0), sub(mul(mirror, mirror), add(series, near)), add(series, near))


def _gelu(x: View, approximate: str = "none") -> View:
    cubic = _polynomial((0.044715, 0, 1, 0), x)
    inner = apply("tanh", mul(cubic, math.sqrt(2 / math.pi)))
    return mul(mul(x, 0.5), add(inner if approximate == "tanh" else _erf(mul(x, 0.5**0.5)), 1))


def _elu(x: View, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> View:
    return mul(where(lt(0, x), x, mul(_expm1(mul(x, input_scale)), alpha)), scale)


def _softplus(x: View, beta: float = 1, threshold: float = 20) -> View:
    return where(lt(threshold, mul(x, beta)), x, div(_log1p(exp(mul(x, beta))), beta))


def _lerp(start: View, end: View, weight: Any) -> View:
    """Interpolate linearly. Like torch's, this gives exactly `end` for a weight of 1."""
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
    "remainder": lambda a, b: _divmod(floor, a, b)[1],
    "fmod": lambda a, b: _divmod(_truncate, a, b)[1],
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
    "floor": partial(_to_whole, floor),
    "ceil": lambda x: neg(_to_whole(floor, neg(x))),
    "trunc": partial(_to_whole, _truncate),
    "round": partial(_to_whole, _round),
    "sign": _sign,
    "sgn": _sign,
    "copysign": lambda a, b: mul(absolute(a), _sign(add(b, div(1, cast(b, a.dtype))))),
    "nan_to_num": _nan_to_num,
    "log1p": _log1p,
    "expm1": _expm1,
    "log2": lambda x: div(log(x), math.log(2)),
    "log10": lambda x: div(log(x), math.log(10)),
    "xlogy": lambda a, b: where(eq(a, 0), 0, mul(a, log(cast(b, a.dtype)))),
    "atanh": lambda x: mul(sub(_log1p(x), _log1p(neg(x))), 0.5),
    "cosh": lambda x: mul(add(exp(x), exp(neg(x))), 0.5),
    "sinh": lambda x: mul(sub(_expm1(x), _expm1(neg(x))), 0.5),
    "erf": _erf,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "elu": _elu,
    "gelu": _gelu,
    "mish": lambda x: mul(x, apply("tanh", _softplus(x))),
    "leaky_relu": lambda x, slope=0.01: where(lt(0, x), x, mul(x, slope)),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "lgamma": partial(_log_gamma, 0),
    "digamma": partial(_log_gamma, 1),
    "polygamma": lambda order, x: _log_gamma(int(order.node.attribute) + 1, x),
    "sigmoid_backward": lambda gradient, y: mul(gradient, mul(y, sub(1, y))),
    "tanh_backward": lambda gradient, y: mul(gradient, sub(1, mul(y, y))),
    "threshold_backward": _rectified,
}
"""The rules that compute in the type of their result."""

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
"""The rules that give booleans, and compute in the type that their arguments promote to."""
