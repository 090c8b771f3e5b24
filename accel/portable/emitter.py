"""Writes a kernel as the C that computes one element of its result.

The text holds no addresses, which it reads from its task. So kernels that are alike, such as the
steps of a recurrent core, share their code.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from rollcast.accel.graph.fusion import Kernel
from rollcast.accel.graph.ir import REDUCTIONS, View
from rollcast.accel.portable.expressions import c_type, converted, expression, literal, neutral

TASK_HEADER = 3
"""The words of a task that program.cl reads itself."""
_COMBINED_BY = {"sum": "add", "dot": "add", "amax": "max", "amin": "min"}
_TERMS_IN_A_PART = 1024
"""A longer sum is made in parts, or its small terms would be rounded away."""


class Emitter:
    def __init__(self, kernel: Kernel, is_bound: Callable[[View], bool], has_doubles: bool) -> None:
        """`is_bound` says whether a view is of the host's arrays, or of the program's own."""
        self.views: list[View] = []
        """What the task must give two words for: an offset, and its step for each update."""
        self._kernel = kernel
        self._is_bound = is_bound
        self._has_doubles = has_doubles
        self._pointers: list[str] = []
        self._lines: list[str] = []
        shape = kernel.target.shape
        for axis, size in enumerate(shape):
            self._lines.append(f"i64 x{axis} = item / {math.prod(shape[axis + 1 :])} % {size};")
        result = self._value(len(kernel.steps) - 1, {})
        self._lines.append(f"{self._element(kernel.target)} = {result};")
        self.text = "\n".join(self._pointers + self._lines)

    def _computed_as(self, dtype: str) -> str:
        return "float32" if dtype == "float64" and not self._has_doubles else dtype

    def _declare(self, dtype: str, value: str) -> str:
        name = f"v{len(self._lines)}"
        self._lines.append(f"{c_type(dtype)} {name} = {value};")
        return name

    def _value(self, number: int, known: dict[int, str]) -> str:
        """Emit a step, unless it is `known` in this scope, and return its variable."""
        if number in known:
            return known[number]
        steps = self._kernel.steps
        op, dtype, inputs, attribute = steps[number]
        dtype = self._computed_as(dtype)
        args = [] if op in REDUCTIONS else [self._value(n, known) for n in inputs]
        if op in REDUCTIONS:
            value = self._reduce(op, dtype, inputs)
        elif op == "const":
            value = literal(attribute, dtype)
        elif op == "iota":
            value = f"{attribute.offset}{self._position(attribute, [], 1)}"
        elif op == "load":
            sizes = attribute.shape[len(self._kernel.shape) :]
            value = self._element(attribute, list(map(self._checked, args, sizes)))
        elif op == "cast":
            value = converted(args[0], steps[inputs[0]].dtype, dtype)
        else:
            value = expression(op, steps[inputs[-1]].dtype, *args)
        known[number] = self._declare(dtype, value)
        return known[number]

    def _reduce(self, op: str, dtype: str, inputs: Sequence[int]) -> str:
        kernel = self._kernel
        combine = _COMBINED_BY[op]
        part = self._declare(dtype, neutral(combine, dtype))
        total = self._declare(dtype, part)
        terms = self._declare("int32", "0")
        for axis, size in enumerate(kernel.reduced, len(kernel.target.shape)):
            self._lines.append(f"for (i64 x{axis} = 0; x{axis} < {size}; x{axis}++)")
        self._lines.append("{")
        known: dict[int, str] = {}
        args = [self._value(n, known) for n in inputs]
        term = self._declare(dtype, expression("mul" if op == "dot" else "copy", dtype, *args))
        self._lines.append(f"{part} = {expression(combine, dtype, part, term)};")
        is_long = math.prod(kernel.reduced) > _TERMS_IN_A_PART
        if in_parts := is_long and combine == "add" and "float" in dtype:
            is_full = f"++{terms} == {_TERMS_IN_A_PART}"
            self._lines.append(f"if ({is_full}) {{ {total} += {part}; {part} = {terms} = 0; }}")
        self._lines.append("}")
        return f"{total} + {part}" if in_parts else part

    def _checked(self, index: str, size: int) -> str:
        """Return the index, or 0 with a fault noted if it is out of range."""
        self._lines.append(f"if ((u64){index} >= {size}) own[0] = 1;")
        return self._declare("int64", f"(u64){index} < {size} ? {index} : 0")

    def _element(self, view: View, indexes: Sequence[str] = ()) -> str:
        word = TASK_HEADER + 2 * len(self.views)
        self.views.append(view)
        base = f"bound + update * task[{word + 1}]" if self._is_bound(view) else "own"
        self._pointers.append(f"GLOBAL char *p{word} = {base} + task[{word}];")
        position = self._position(view, indexes, np.dtype(view.dtype).itemsize)
        return f"*(GLOBAL {c_type(self._computed_as(view.dtype))} *)(p{word}{position})"

    def _position(self, view: View, indexes: Sequence[str], scale: int) -> str:
        names = [*(f"x{axis}" for axis in range(len(view.shape) - len(indexes))), *indexes]
        pairs = zip(names, view.strides, strict=True)
        return "".join(f" + {name} * {stride * scale}" for name, stride in pairs if stride)
