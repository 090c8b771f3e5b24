"""A matrix product and a transposition for Numba code, written in LLVM's vector instructions.

BLAS repacks its operands and leaves the activation to a second pass, which is much of the cost
of a small layer. This product reads its operands where they lie. It keeps a tile of the result in
registers, and applies the activation before it stores the tile. Every element is summed in the
same order, so it does not depend on the other rows or columns.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rollcast.accel.cpu.vectors import INDEX, Strided, Vectors, matrices_in, tile_shape

LINEAR = 0
TANH = 1
RELU = 2
TANH_SLOPE = 3
RELU_SLOPE = 4
ACTIVATIONS = {"linear": LINEAR, "tanh": TANH, "relu": RELU}
SLOPES = {"linear": LINEAR, "tanh": TANH_SLOPE, "relu": RELU_SLOPE}
SQUARE = 8
"""The side of the squares that `transpose_square` moves."""

_PREFETCH_ROWS = 24
_INTERLEAVINGS = {  # by the distance between two lines, the lanes that each takes from both
    1: ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
    2: ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
    4: ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
}
_INTERLEAVED_COLUMNS = (0, 2, 1, 3, 4, 6, 5, 7)
_TILE_HEIGHTS = (6, 5, 4, 2, 1)


class _Product:
    """Emits the code of `multiply`."""

    def __init__(self, vectors: Vectors, matrices: list[Strided], add: Any, finish: Any) -> None:
        self._vectors = vectors
        self._builder = vectors.builder
        self._a, self._b, self._out, self._other = matrices
        self._add = add
        self._finish = finish
        for matrix in matrices[1:]:
            matrix.strides[1] = INDEX(1)
        is_one_row = self._builder.icmp_signed("==", self._other.shape[0], INDEX(1))
        self._other.strides[0] = self._builder.select(is_one_row, INDEX(0), self._other.strides[0])

    def emit(self, widths: tuple[int, ...]) -> None:
        """Cover the columns with the widest tiles that fit, and the rest with masked vectors."""
        builder = self._builder
        lanes = self._vectors.lanes
        columns = self._out.shape[1]
        cursor = cgutils.alloca_once_value(builder, INDEX(0))
        for width in widths:
            with self._advancing(cursor, width * lanes, columns) as column:
                self._emit_columns(column, width, None)
        with self._advancing(cursor, lanes, builder.add(columns, INDEX(lanes - 1))) as column:
            self._emit_columns(column, 1, self._vectors.first_lanes(builder.sub(columns, column)))

    @contextmanager
    def _advancing(self, cursor: Any, step: int, limit: Any) -> Iterator[Any]:
        """Emit a loop that moves `cursor` on, for as long as a whole step fits below `limit`."""
        builder = self._builder
        stop = builder.sub(limit, INDEX(step - 1))
        with cgutils.for_range_slice(builder, builder.load(cursor), stop, INDEX(step)) as (at, _):
            yield at
            builder.store(builder.add(at, INDEX(step)), cursor)

    def _emit_columns(self, column: Any, width: int, mask: Any) -> None:
        builder = self._builder
        columns = [builder.add(column, INDEX(n * self._vectors.lanes)) for n in range(width)]
        cursor = cgutils.alloca_once_value(builder, INDEX(0))
        for height in _TILE_HEIGHTS:
            with self._advancing(cursor, height, self._out.shape[0]) as row:
                rows = [builder.add(row, INDEX(n)) for n in range(height)]
                self._emit_tile(rows, columns, mask)

    def _emit_tile(self, rows: list[Any], columns: list[Any], mask: Any) -> None:
        builder = self._builder
        vectors = self._vectors
        zero = vectors.constant(0)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in columns] for _ in rows]
        cells = [
            (total, row, column)
            for row, totals in zip(rows, sums, strict=True)
            for column, total in zip(columns, totals, strict=True)
        ]
        with builder.if_then(self._add):
            for total, row, column in cells:
                builder.store(vectors.load(self._other.at(row, column), mask), total)

        # Tiles go down a column, and the CPU does not foresee such strides. What another core
        # wrote last, such as a weight or a gradient, would arrive a line at a time.
        last_column = builder.add(columns[-1], INDEX(vectors.lanes - 1))
        for row in rows:
            below = builder.add(row, INDEX(len(rows)))
            vectors.prefetch(self._out.at(below, last_column), for_writing=True)
        ahead = builder.add(rows[0], INDEX(_PREFETCH_ROWS))
        with cgutils.for_range(builder, self._a.shape[1]) as loop:
            vectors.prefetch(self._a.at(ahead, loop.index), for_writing=False)
            right = [vectors.load(self._b.at(loop.index, column), mask) for column in columns]
            for row, totals in zip(rows, sums, strict=True):
                left = vectors.broadcast(builder.load(self._a.at(row, loop.index)))
                for vector, total in zip(right, totals, strict=True):
                    builder.store(vectors.multiply_add(left, vector, builder.load(total)), total)

        end = builder.append_basic_block()
        switch = builder.switch(self._finish, end)
        for finish in (LINEAR, TANH, RELU, TANH_SLOPE, RELU_SLOPE):
            case = builder.append_basic_block()
            switch.add_case(INDEX(finish), case)
            builder.position_at_end(case)
            for total, row, column in cells:
                value = self._finished(finish, builder.load(total), row, column, mask)
                vectors.store(value, self._out.at(row, column), mask)
            builder.branch(end)
        builder.position_at_end(end)

    def _finished(self, finish: int, total: Any, row: Any, column: Any, mask: Any) -> Any:
        builder = self._builder
        vectors = self._vectors
        if finish == LINEAR:
            return total
        if finish == TANH:
            return vectors.tanh(total)
        if finish == RELU:
            return vectors.replace(total, "<", 0)
        y = vectors.load(self._other.at(row, column), mask)
        if finish == TANH_SLOPE:
            slope = vectors.multiply_add(builder.fneg(y), y, vectors.constant(1))
            return builder.fmul(total, slope)
        zero = vectors.constant(0)
        return builder.select(builder.fcmp_ordered(">", y, zero), total, zero)


@intrinsic
def multiply(_: Any, a: Any, b: Any, out: Any, other: Any, add: Any, finish: Any) -> Any:
    """Set `out` to `a @ b`, plus `other` if `add`, and then apply `finish`.

    `finish` is an activation, or a slope: the result is then multiplied by that activation's
    derivative where its output is `other`. `other` may be one row, which is repeated. Only `a` may
    be transposed. The sizes are taken from `out` and from the columns of `a`, and none is checked.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        triple, _, features = context.codegen().magic_tuple()
        lanes, widths = tile_shape(triple, features)
        matrices = matrices_in(context, builder, signature, values)
        _Product(Vectors(builder, lanes), matrices, *values[4:]).emit(widths)

    return types.void(a, b, out, other, types.boolean, types.int64), generate


@intrinsic
def transpose_square(_: Any, source: Any, target: Any, row: Any, column: Any) -> Any:
    """Copy the square of `source` that starts at (row, column) to its place in the transpose."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        source, target = matrices_in(context, builder, signature, values)
        row, column = values[2:]
        vectors = Vectors(builder, SQUARE)
        offsets = [INDEX(n) for n in range(SQUARE)]
        lines = [vectors.load(source.at(builder.add(row, n), column)) for n in offsets]
        for size, (upper, lower) in _INTERLEAVINGS.items():
            lines = [
                vectors.shuffle(lines[n & ~size], lines[n | size], lower if n & size else upper)
                for n in range(SQUARE)
            ]
        for n, line in zip(_INTERLEAVED_COLUMNS, lines, strict=True):
            vectors.store(line, target.at(builder.add(column, INDEX(n)), row))

    return types.void(source, target, types.int64, types.int64), generate
