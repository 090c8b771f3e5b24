"""Functions of one float32, for Numba code. Unlike libm's, they let a loop be vectorised."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from rollcast.accel.cpu.compiler import OPTIONS
from rollcast.accel.cpu.vectors import TANH_LIMIT, TANH_P, TANH_Q

f32 = np.float32
_inlined = register_jitable(forceinline=True, error_model="numpy", fastmath=OPTIONS["fastmath"])

_LOG_2 = 0.6931471805599453
_EXP_RANGE = (-87.0, 88.0)
_EXP_SERIES = (1.0, 1.0, 1 / 2, 1 / 6, 1 / 24, 1 / 120, 1 / 720, 1 / 5040)
_ATANH_SERIES = (1.0, 1 / 3, 1 / 5, 1 / 7, 1 / 9)
_MANTISSA_BITS = 23
_SQRT_HALF_BITS = 0x3F3504F3


@_inlined
def _polynomial(coefficients: Any, x: Any) -> Any:
    total = f32(coefficients[-1])
    for index in range(len(coefficients) - 2, -1, -1):
        total = total * x + f32(coefficients[index])
    return total


@_inlined
def clip(x: Any, low: Any, high: Any) -> Any:
    """Return `x` within the bounds. NaN stays NaN."""
    x = f32(low) if x < f32(low) else x
    return f32(high) if x > f32(high) else x


@_inlined
def tanh(x: Any) -> Any:
    x = clip(x, -TANH_LIMIT, TANH_LIMIT)
    return x * _polynomial(TANH_P, x * x) / _polynomial(TANH_Q, x * x)


@_inlined
def exp(x: Any) -> Any:
    """Return e to the `x`, as a power of two times a series in what is left."""
    low, high = _EXP_RANGE
    inside = x if x > f32(low) else f32(low)
    inside = inside if inside < f32(high) else f32(high)
    power = np.floor(inside * f32(1 / _LOG_2) + f32(0.5))
    scale = np.int32((np.int32(power) + 127) << _MANTISSA_BITS).view(f32)
    result = scale * _polynomial(_EXP_SERIES, x - power * f32(_LOG_2))
    result = f32(0) if x < f32(low) else result
    return f32(np.inf) if x > f32(high) else result


@_inlined
def log(x: Any) -> Any:
    """Return the logarithm of a positive, finite `x`, from its exponent and a series."""
    bits = f32(x).view(np.int32)
    power = np.int32(np.int32(bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS)
    mantissa = np.int32(bits - (power << _MANTISSA_BITS)).view(f32)
    ratio = (mantissa - f32(1)) / (mantissa + f32(1))
    return f32(power) * f32(_LOG_2) + f32(2) * ratio * _polynomial(_ATANH_SERIES, ratio * ratio)


@_inlined
def softplus(x: Any) -> Any:
    """Return log(1 + exp(x)), without overflow."""
    return (f32(0) if x < f32(0) else x) + log(f32(1) + exp(-abs(x)))
