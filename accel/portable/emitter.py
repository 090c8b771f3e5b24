"""Writes a kernel as the C that computes one element of its result, or a tile of a product's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from rollcast.accel.graph.build import const
from rollcast.accel.graph.fusion import Kernel, Step
from rollcast.accel.graph.ir import COMBINED_BY, REDUCTIONS, View
from rollcast.accel.portable.expressions import c_type, converted, expression, literal, neutral

TASK_HEADER = 3
"""The number of words at the start of a task, which program.cl reads itself."""
_TERMS_IN_A_PART = 1024
"""The most terms summed in one part. In a longer sum, small terms would be rounded away."""
_TILE_SIDE = 4


class TileEmitter(ABC):
    """Writes the steps for one tile. A subclass says which tile, and where the arrays are."""

    _INDEX = "i64"
    _FAULT = "own[0]"
    _FLOAT_SUFFIX = ""
    _has_doubles = True

    def __init__(self, kernel: Kernel, tile_size: int, for_each_element: str) -> None:
        """Emit the steps. `for_each_element` opens a loop over `t` that sets the axes' values."""
        self._kernel = kernel
        self._tile_size = tile_size
        self._for_each_element = for_each_element
        self._lines: list[str] = []
        steps = kernel.steps
        known = {n: self._reduce(step) for n, step in enumerate(steps) if step.op in REDUCTIONS}
        # What follows a reduction is not unrolled, so that it compiles quickly.
        self._lines.append(for_each_element.replace('"unroll"', '"unroll 1"'))
        result = self._value(len(steps) - 1, known)
        self._lines += f"{self._element(kernel.target)} = {result};", "}"

    @abstractmethod
    def _element(self, view: View, indexes: Sequence[str] = ()) -> str:
        """Return the view's element at the axes `x0`, `x1` and so on, and then these indexes."""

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
        args = [self._value(n, known) for n in inputs]
        if op == "const":
            value = literal(const(attribute, dtype).node.attribute, dtype)
        elif op == "iota":
            value = f"{attribute.offset}{self._position(attribute, [], 1)}"
        elif op == "load":
            sizes = attribute.shape[len(self._kernel.shape) :]
            value = self._element(attribute, list(map(self._checked, args, sizes)))
        elif op == "cast":
            value = converted(args[0], steps[inputs[0]].dtype, dtype)
        else:
            value = expression(op, steps[inputs[-1]].dtype, *args, float_suffix=self._FLOAT_SUFFIX)
        known[number] = self._declare(dtype, value)
        return known[number]

    def _reduce(self, step: Step) -> str:
        """Emit the kernel's one reduction, and return its value for the tile's element `t`."""
        kernel = self._kernel
        dtype = self._computed_as(step.dtype)
        combine = COMBINED_BY[step.op]
        each = f"for (int t = 0; t < {self._tile_size}; t++)"
        is_long = math.prod(kernel.reduced) > _TERMS_IN_A_PART
        in_parts = is_long and combine == "add" and "float" in dtype
        for name in ("part", "total") if in_parts else ("part",):
            self._lines.append(f"{c_type(dtype)} {name}[{self._tile_size}];")
            self._lines.append(f"{each} {name}[t] = {neutral(combine, dtype)};")
        terms = self._declare("int32", "0") if in_parts else ""
        for axis, size in enumerate(kernel.reduced, len(kernel.target.shape)):
            self._lines.append(f"for ({self._INDEX} x{axis} = 0; x{axis} < {size}; x{axis}++)")
        self._lines += "{", self._for_each_element
        known: dict[int, str] = {}
        args = [self._value(n, known) for n in step.inputs]
        term = self._declare(dtype, expression("mul" if args[1:] else "copy", dtype, *args))
        self._lines += f"part[t] = {expression(combine, dtype, 'part[t]', term)};", "}"
        if in_parts:
            self._lines.append(f"if (++{terms} % {_TERMS_IN_A_PART} == 0)")
            self._lines.append(f"{each} {{ total[t] += part[t]; part[t] = 0; }}")
        self._lines.append("}")
        return "(total[t] + part[t])" if in_parts else "part[t]"

    def _checked(self, index: str, size: int) -> str:
        """Return the index, or 0 with a fault noted if it is out of range."""
        self._lines.append(f"if ((u64){index} >= {size}) {self._FAULT} = 1;")
        return self._declare("int64", f"(u64){index} < {size} ? {index} : 0")

    def _position(self, view: View, indexes: Sequence[str], scale: int) -> str:
        names = [*(f"x{axis}" for axis in range(len(view.shape) - len(indexes))), *indexes]
        pairs = zip(names, view.strides, strict=True)
        return "".join(f" + {name} * {stride * scale}" for name, stride in pairs if stride)


class Emitter(TileEmitter):
    """Writes a device's work-item. The text holds no addresses, which it reads from its task.

    So kernels that are alike, such as the steps of a recurrent core, share their code.
    """

    def __init__(self, kernel: Kernel, is_bound: Callable[[View], bool], has_doubles: bool) -> None:
        """Emit the kernel. `is_bound` says whether a view is of the host's arrays."""
        self.views: list[View] = []
        """The views for which the task gives two words: an offset, and its step for each update."""
        self._is_bound = is_bound
        self._has_doubles = has_doubles
        self._pointers: list[str] = []
        sides = _tile_of(kernel)
        counts = [size // side for size, side in zip(kernel.target.shape, sides, strict=True)]
        self.items = math.prod(counts)
        loop = f'_Pragma("unroll") for (int t = 0; t < {math.prod(sides)}; t++) {{'
        for axis, (count, side) in enumerate(zip(counts, sides, strict=True)):
            first = f"(i64)(item / {math.prod(counts[axis + 1 :])} % {count} * {side})"
            within = f"t / {math.prod(sides[axis + 1 :])} % {side}"
            loop += f"\ni64 x{axis} = {first} + {within};"
        super().__init__(kernel, math.prod(sides), loop)
        self.text = "\n".join(self._pointers + self._lines)

    def _element(self, view: View, indexes: Sequence[str] = ()) -> str:
        word = TASK_HEADER + 2 * len(self.views)
        self.views.append(view)
        base = f"bound + update * task[{word + 1}]" if self._is_bound(view) else "own"
        self._pointers.append(f"GLOBAL char *p{word} = {base} + task[{word}];")
        position = self._position(view, indexes, np.dtype(view.dtype).itemsize)
        return f"*(GLOBAL {c_type(self._computed_as(view.dtype))} *)(p{word}{position})"


def _tile_of(kernel: Kernel) -> list[int]:
    """Return a work-item's extent on each axis. In a tile, each load serves several products."""
    shape = kernel.target.shape
    sides = [1] * len(shape)
    for operand in (n for step in kernel.steps if step.op == "dot" for n in step.inputs):
        strides = kernel.steps[operand].attribute.strides
        if axes := [n for n, size in enumerate(shape) if not (strides[n] or size % _TILE_SIDE)]:
            sides[axes[-1]] = _TILE_SIDE
    return sides
