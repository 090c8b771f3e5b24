"""Emits a kernel's loops, with vectors along one axis and a tile of sums in registers.

A matrix product is the case in which one operand is a vector and the other is broadcast. It reads
its operands where they lie, and applies whatever follows it before it stores the tile.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rollcast.accel.cpu.code.instructions import Function, Value, constant, lane_numbers
from rollcast.accel.graph.fusion import Step
from rollcast.accel.graph.ir import COMBINED_BY, REDUCTIONS, Shape

_TILE_HEIGHT = 6
SQUARE = 8
INTERLEAVINGS = {  # by the distance between two lines, the lanes that each takes from both
    1: ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
    2: ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
    4: ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
}
INTERLEAVED_COLUMNS = 0, 2, 1, 3, 4, 6, 5, 7


class Access(NamedTuple):
    """How a kernel moves through one of its arguments. An `iota` counts its address."""

    strides: Shape
    """The strides along the kernel's axes, in bytes."""
    indexed: tuple[tuple[int, int], ...] = ()
    """The size and the stride of each axis that is indexed."""


class Loops(NamedTuple):
    """A kernel's loops, as all that its code depends on. Its function takes an array of addresses.

    These are one for each access, and then that of a byte to set if an index is out of range.
    """

    shape: Shape
    rank: int
    """The number of leading axes that are the result's. The others are reduced."""
    steps: tuple[Step, ...]
    """The loop's body. A `load` or an `iota` has its access's number, and a `const` its text."""
    accesses: tuple[Access, ...]
    """The accesses to each argument, with the result's first."""


class Vectors(NamedTuple):
    lanes: int
    per_tile: int
    """How many vectors wide a tile of sums can be, and still stay in the registers."""


Pointers = list[Value]


def emit_loops(loops: Loops, vectors: Vectors) -> Function:
    emitter = _Emitter(_joined_axes(loops), vectors)
    emitter.emit()
    return emitter.function


def _joined_axes(loops: Loops) -> Loops:
    """Order the result's axes as it is stored, and join those that all accesses run through."""
    order = sorted(range(loops.rank), key=lambda axis: -loops.accesses[0].strides[axis])
    axes: list[tuple[int, list[int], bool]] = []
    for axis in [*order, *range(loops.rank, len(loops.shape))]:
        size = loops.shape[axis]
        strides = [access.strides[axis] for access in loops.accesses]
        is_kept = axis < loops.rank
        if axes and axes[-1][1:] == ([size * stride for stride in strides], is_kept):
            axes[-1] = axes[-1][0] * size, strides, is_kept
        elif size > 1:
            axes.append((size, strides, is_kept))
    accesses = tuple(
        access._replace(strides=tuple(strides[number] for _, strides, _ in axes))
        for number, access in enumerate(loops.accesses)
    )
    return Loops(tuple(x[0] for x in axes), sum(x[2] for x in axes), loops.steps, accesses)


class _Emitter:
    def __init__(self, loops: Loops, vectors: Vectors) -> None:
        self.function = Function()
        self._shape, self._rank, self._steps, self._accesses = loops
        self._vectors = vectors
        self._reduction = next((n for n, x in enumerate(loops.steps) if x.op in REDUCTIONS), None)
        self._reduced_steps: set[int] = set()
        if self._reduction is not None:
            self._reduced_steps.add(self._reduction)
            for number in range(self._reduction, -1, -1):
                if number in self._reduced_steps:
                    self._reduced_steps.update(loops.steps[number].inputs)
        self._axis = min(range(len(self._shape)), key=self._cost, default=None)
        """The axis that vectors run along."""

    def emit(self) -> None:
        function = self.function
        self._spare = function.emit(f"alloca [{8 * 8 * 64} x i8], align 64", "pointer")
        numbers = (constant(n, "int64") for n in range(len(self._accesses) + 1))
        slots = (function.advance(Value("%args", "pointer"), n, 8) for n in numbers)
        *pointers, self._fault = (function.load(slot, "pointer", 0, 0) for slot in slots)
        axis = self._axis
        tile = self._tile_axis()
        if square := self._transposed_axes():
            outer = [n for n in range(self._rank) if n not in square]
            self._nest(outer, pointers, lambda at, _: self._transpose(at, *square))
            return
        outer = [n for n in range(self._rank) if n not in (axis, tile)]
        if axis is None or axis >= self._rank:
            self._nest(outer, pointers, lambda at, _: self._tiles(at, tile, 0))
            return
        width = self._vectors.lanes
        if self._reduction is not None:
            width *= 4 if tile is None else self._vectors.per_tile
            width = min(width, 64)

        def columns(at: Pointers, _: list[Value]) -> None:
            self._chunks(axis, width, at, lambda at, lanes: self._tiles(at, tile, lanes))

        self._nest(outer, pointers, columns)

    def _cost(self, axis: int) -> float:
        """Estimate the instructions for each element of the result, with vectors along an axis."""
        size = self._shape[axis]
        lanes = size / math.ceil(size / self._vectors.lanes)
        terms = math.prod(self._shape[self._rank :])

        def access_cost(number: int, dtype: str) -> float:
            stride = self._accesses[number].strides[axis]
            return 1 if stride in (0, np.dtype(dtype).itemsize) else 2 * lanes

        cost = access_cost(0, self._steps[-1].dtype) / lanes if axis < self._rank else 8.0
        varies: list[bool] = []
        for number, step in enumerate(self._steps):
            each = 1.0
            varies.append(any(varies[n] for n in step.inputs))
            if step.op in ("load", "iota"):
                each = 2 * lanes if varies[-1] else access_cost(step.attribute, step.dtype)
                each = 1 if step.op == "iota" else each
                varies[-1] |= bool(self._accesses[step.attribute].strides[axis])
            if number in self._reduced_steps:
                cost += each * terms / lanes
            else:
                cost += each / lanes if axis < self._rank else each
        return cost

    def _tile_axis(self) -> int | None:
        """Return an axis along which a product's vector can be used again."""
        if self._reduction is None or self._axis is None:
            return None
        step = self._steps[self._reduction]
        others = [n for n in range(self._rank) if n != self._axis]
        if step.op != "dot":
            return None
        operands = [self._accesses[self._steps[n].attribute].strides for n in step.inputs]
        shared = [n for n in others if any(x[self._axis] and not x[n] for x in operands)]
        tall = [n for n in shared if self._shape[n] >= _TILE_HEIGHT]
        if tall and all(x[self._axis] for x in operands):  # read the larger one fewer times
            return min(tall, key=self._shape.__getitem__)
        return max(shared, key=self._shape.__getitem__, default=None)

    def _moved(self, pointers: Pointers, axis: int, index: Value, step: int = 1) -> Pointers:
        pairs = zip(pointers, self._accesses, strict=True)
        return [self.function.advance(at, index, x.strides[axis] * step) for at, x in pairs]

    def _nest(
        self, axes: Sequence[int], pointers: Pointers, body: Callable, carried: Sequence[Value] = ()
    ) -> list[Value]:
        if not axes:
            return body(pointers, carried)

        def inner(index: Value, values: list[Value]) -> list[Value]:
            return self._nest(axes[1:], self._moved(pointers, axes[0], index), body, values)

        return self.function.loop(self._shape[axes[0]], inner, carried)

    def _chunks(
        self, axis: int, width: int, pointers: Pointers, body: Callable[[Pointers, int], None]
    ) -> None:
        """Cover an axis in whole widths, and then the rest."""
        count, rest = divmod(self._shape[axis], width)
        if count:
            self.function.loop(
                count, lambda n, _: body(self._moved(pointers, axis, n, width), width)
            )
        if rest:
            body(self._moved(pointers, axis, constant(count, "int64"), width), rest)

    def _tiles(self, pointers: Pointers, tile: int | None, lanes: int) -> None:
        lanes *= lanes > 1
        if self._reduction is None:
            self._finish(pointers, lanes, {})
        elif tile is None:
            self._finish(pointers, lanes, {self._reduction: self._reduce(pointers, 0, 1, lanes)[0]})
        else:
            height = _TILE_HEIGHT if lanes > self._vectors.lanes else 8 if lanes else 4
            self._chunks(tile, height, pointers, lambda at, n: self._tile(at, tile, n, lanes))

    def _tile(self, pointers: Pointers, tile: int, height: int, lanes: int) -> None:
        """Emit a tile. Its sums go through the stack, so that what follows them is emitted once."""
        function = self.function
        assert self._reduction is not None
        sums = self._reduce(pointers, tile, height, lanes)
        dtype = sums[0].dtype
        size = np.dtype(dtype).itemsize
        is_last = self._reduction == len(self._steps) - 1
        for row, total in enumerate(sums):
            index = constant(row, "int64")
            if is_last:
                self._finish(self._moved(pointers, tile, index), lanes, {self._reduction: total})
            else:
                function.store(total, function.advance(self._spare, index, 512), lanes, size)

        def finish(row: Value, _: list[Value]) -> None:
            total = function.load(function.advance(self._spare, row, 512), dtype, lanes, size)
            self._finish(self._moved(pointers, tile, row), lanes, {self._reduction: total})

        if not is_last:
            function.loop(height, finish)

    def _reduce(self, pointers: Pointers, tile: int, height: int, lanes: int) -> list[Value]:
        """Return the reduction's value in each row of a tile."""
        function = self.function
        assert self._reduction is not None
        step = self._steps[self._reduction]
        op = COMBINED_BY[step.op]
        start = constant(_neutral(op, step.dtype), step.dtype)
        axes = [n for n in range(self._rank, len(self._shape)) if n != self._axis]

        def accumulate(at: Pointers, totals: Sequence[Value]) -> list[Value]:
            results = []
            known: dict[int, Value] = {}
            for row, total in enumerate(totals):
                moved = self._moved(at, tile, constant(row, "int64")) if row else at
                terms = [self._value(n, moved, total.lanes, known) for n in step.inputs]
                term = function.apply("mul", *terms) if step.op == "dot" else terms[0]
                results.append(function.apply(op, total, term))
                if height > 1:
                    reads = {n: self._accesses[self._steps[n].attribute] for n in step.inputs}
                    known = {n: known[n] for n, x in reads.items() if not x.strides[tile]}
            return results

        axis = self._axis
        if axis is None or axis < self._rank:
            return self._nest(axes, pointers, accumulate, [function.splat(start, lanes)] * height)
        width = self._vectors.lanes * (4 if height == 1 else 1)
        while width > max(self._shape[axis], self._vectors.lanes):
            width //= 2
        count, rest = divmod(self._shape[axis], width)

        def whole(at: Pointers, totals: list[Value]) -> list[Value]:
            return function.loop(
                count, lambda n, x: accumulate(self._moved(at, axis, n, width), x), totals
            )

        parts = []
        if count:
            parts.append(self._nest(axes, pointers, whole, [function.splat(start, width)] * height))
        if rest:
            last = self._moved(pointers, axis, constant(count, "int64"), width)
            starts = [function.splat(start, rest * (rest > 1))] * height
            parts.append(self._nest(axes, last, accumulate, starts))
        sums = [[function.reduce_lanes(op, x) for x in row] for row in zip(*parts, strict=True)]
        return [function.apply(op, *row) if len(row) > 1 else row[0] for row in sums]

    def _finish(self, pointers: Pointers, lanes: int, known: dict) -> None:
        value = self._value(len(self._steps) - 1, pointers, lanes, known)
        self.function.store(value, pointers[0], lanes, self._lane_step(0, lanes))

    def _lane_step(self, access: int, lanes: int) -> int:
        return self._accesses[access].strides[self._axis or 0] if lanes else 0

    def _value(self, number: int, pointers: Pointers, lanes: int, known: dict[int, Value]) -> Value:
        if number in known:
            return known[number]
        function = self.function
        op, dtype, inputs, attribute = self._steps[number]
        values = [self._value(n, pointers, lanes, known) for n in inputs]
        if op == "const":
            value = Value(attribute, dtype)
        elif op == "iota":
            value = function.emit(f"ptrtoint {pointers[attribute]} to i64", "int64")
            value = function.cast(value, dtype)
            if step := self._lane_step(attribute, lanes):
                numbers = lane_numbers(range(0, step * lanes, step), dtype)
                value = function.apply("add", value, numbers)
        elif op == "load":
            pointer = pointers[attribute]
            for index, (size, stride) in zip(
                values, self._accesses[attribute].indexed, strict=True
            ):
                pointer = function.advance(pointer, self._checked(index, size), stride)
            value = function.load(pointer, dtype, lanes, self._lane_step(attribute, lanes))
        elif op in ("cast", "copy"):
            value = function.cast(values[0], dtype)
        else:
            value = function.apply(op, *values)
        known[number] = value
        return value

    def _checked(self, index: Value, size: int) -> Value:
        """Return the index, or 0 with a fault noted if it is out of range."""
        function = self.function
        is_out = function.apply("le", size, index._replace(dtype="uint64"))
        any_out = function.reduce_lanes("max", is_out)
        unused = function.advance(self._spare, constant(1, "int64"), 4095)
        note = function.apply("where", any_out, self._fault, unused)
        function.store(constant(1, "uint8"), note, 0, 0)
        return function.apply("where", is_out, 0, index)

    def _transposed_axes(self) -> tuple[int, int] | None:
        """For a transposition of whole squares, return the axes that are read and written along."""
        if [(x.op, x.dtype) for x in self._steps if x.op != "copy"] != [("load", "float32")]:
            return None
        target, source = (access.strides for access in self._accesses)
        if 4 not in source or 4 not in target or source.index(4) == target.index(4):
            return None
        axes = source.index(4), target.index(4)
        return None if any(self._shape[axis] % SQUARE for axis in axes) else axes

    def _transpose(self, pointers: Pointers, read: int, written: int) -> None:
        function = self.function

        def line(at: Pointers, axis: int, number: int) -> Pointers:
            return self._moved(at, axis, constant(number, "int64"))

        def square(at: Pointers, _: int) -> None:
            numbers = range(SQUARE)
            lines = [function.load(line(at, written, n)[1], "float32", SQUARE, 4) for n in numbers]
            for size, (upper, lower) in INTERLEAVINGS.items():
                pairs = [(lines[n & ~size], lines[n | size], n & size) for n in numbers]
                lines = [function.shuffle(a, b, lower if odd else upper) for a, b, odd in pairs]
            for column, value in zip(INTERLEAVED_COLUMNS, lines, strict=True):
                function.store(value, line(at, read, column)[0], SQUARE, 4)

        self._chunks(
            written, SQUARE, pointers, lambda at, _: self._chunks(read, SQUARE, at, square)
        )


def _neutral(op: str, dtype: str) -> float:
    if op == "add":
        return 0
    if dtype == "bool":
        return op == "min"
    if dtype.startswith("float"):
        return math.inf if op == "min" else -math.inf
    return getattr(np.iinfo(dtype), "max" if op == "min" else "min")
