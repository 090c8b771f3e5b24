"""Writes the graph's types, numbers and elementwise operations in C."""

import math
from typing import Any

import numpy as np

from rollcast.accel.graph.ir import FLOAT_FUNCTIONS

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "shift": ">>"}
_OF_BOOLEANS = {"add": "or", "sub": "xor"}
# Each keeps NaN, for the learner to detect it.
_CHOICES = {
    "copy": "{0}",
    "where": "{0} ? {1} : {2}",
    "max": "{0} < {1} || {1} != {1} ? {1} : {0}",
    "min": "{1} < {0} || {1} != {1} ? {1} : {0}",
    "relu": "{0} < 0 ? 0 : {0}",
    "relu_grad": "{1} <= 0 ? 0 : {0}",
}


def c_type(dtype: str) -> str:
    names = {"bool": "u8", "float32": "float", "float64": "double"}
    return names.get(dtype) or dtype[0] + dtype.partition("int")[2]


def literal(number: Any, dtype: str) -> str:
    """Return a number, which this type can hold, as a constant."""
    if "float" not in dtype:
        return f"({c_type(dtype)}){int(number) % 2**64:#x}UL"
    if math.isfinite(number):  # nine digits give a float32 back exactly
        return f"{number:#.9g}f" if dtype == "float32" else repr(float(number))
    return "NAN" if math.isnan(number) else f"{'-' * (number < 0)}INFINITY"


def expression(op: str, dtype: str, *args: str, float_suffix: str = "") -> str:
    """Return an operation on variables, of which the last has this type."""
    a = args[0]
    b = args[-1]
    suffix = float_suffix * (dtype == "float32")
    if op in _CHOICES:
        return _CHOICES[op].format(*args)
    if op in (*FLOAT_FUNCTIONS, "pow"):
        return f"{op}{suffix}({', '.join(args)})"
    if "float" in dtype:
        unary = {"neg": f"-{a}", "abs": f"fabs{suffix}({a})"}
        return unary.get(op) or f"{a} {_OPERATORS[op]} {b}"
    # In C only unsigned arithmetic wraps, and a division can trap.
    unsigned = "(u64)" if "64" in dtype else "(u32)"
    negated = f"({c_type(dtype)})-{unsigned}{a}"
    if dtype == "bool":
        op = _OF_BOOLEANS.get(op, op)
    if op in ("add", "sub", "mul"):
        return f"{unsigned}{a} {_OPERATORS[op]} {unsigned}{b}"
    if op == "div":
        quotient = f"{a} / ({b} ? {b} : 1)"
        return f"{b} == -1 ? {negated} : {quotient}" if dtype[0] == "i" else quotient
    unary = {"neg": negated, "abs": f"{a} < 0 ? {negated} : {a}"}
    return unary.get(op) or f"{a} {_OPERATORS[op]} {b}"


def converted(value: str, source: str, dtype: str) -> str:
    """Return an expression that converts a variable from `source` to `dtype` safely."""
    if dtype == "bool":
        return f"{value} != 0"
    if "float" in source and "float" not in dtype:  # out of range, C would define nothing
        lowest = literal(-(2**63), "int64")
        return f"({c_type(dtype)})(fabs({value}) < 9.2e18f ? (i64){value} : {lowest})"
    return value


def neutral(op: str, dtype: str) -> str:
    """Return the identity element of `add`, `max` or `min`, as a constant."""
    if op == "add" or dtype == "bool":
        return literal(op == "min", dtype)
    if "float" in dtype:
        return literal(math.inf if op == "min" else -math.inf, dtype)
    return literal(np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min, dtype)
