"""A dense layer and a transposition for Numba code, whose sizes are known only as it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rollcast.accel.cpu.code.loops import INTERLEAVED_COLUMNS, INTERLEAVINGS, SQUARE
from rollcast.accel.cpu.code.machine import vectors_for
from rollcast.accel.cpu.conv.vectors import INDEX, Strided, Vectors, matrices_in

_TILE_HEIGHTS = (6, 5, 4, 2, 1)


class _Product:
    """Emits the code of `rectified_product`."""

    def __init__(self, vectors: Vectors, matrices: list[Strided]) -> None:
        self._vectors = vectors
        self._builder = vectors.builder
        self._a, self._b, self._out, self._bias = matrices
        for matrix in matrices[1:]:
            matrix.strides[1] = INDEX(1)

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
        biases = [vectors.load(self._bias.at(INDEX(0), column), mask) for column in columns]
        sums = [[cgutils.alloca_once_value(builder, bias) for bias in biases] for _ in rows]
        with cgutils.for_range(builder, self._a.shape[1]) as loop:
            right = [vectors.load(self._b.at(loop.index, column), mask) for column in columns]
            for row, totals in zip(rows, sums, strict=True):
                left = vectors.broadcast(builder.load(self._a.at(row, loop.index)))
                for vector, total in zip(right, totals, strict=True):
                    builder.store(vectors.multiply_add(left, vector, builder.load(total)), total)
        zero = vectors.constant(0)
        for row, totals in zip(rows, sums, strict=True):
            for column, total in zip(columns, map(builder.load, totals), strict=True):
                value = builder.select(builder.fcmp_ordered("<", total, zero), zero, total)
                vectors.store(value, self._out.at(row, column), mask)


@intrinsic
def rectified_product(_: Any, a: Any, b: Any, out: Any, bias: Any) -> Any:
    """Set `out` to the ReLU of `a @ b` plus a row of biases. No size is checked."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        triple, _, features = context.codegen().magic_tuple()
        lanes, width = vectors_for(triple, features)
        matrices = matrices_in(context, builder, signature, values)
        _Product(Vectors(builder, lanes), matrices).emit((4, 2) if width == 4 else (2,))

    return types.void(a, b, out, bias), generate


@intrinsic
def transpose_square(_: Any, source: Any, target: Any, row: Any, column: Any) -> Any:
    """Copy the square of `source` that starts at (row, column) to its place in the transpose."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        source, target = matrices_in(context, builder, signature, values)
        row, column = values[2:]
        vectors = Vectors(builder, SQUARE)
        offsets = [INDEX(n) for n in range(SQUARE)]
        lines = [vectors.load(source.at(builder.add(row, n), column)) for n in offsets]
        for size, (upper, lower) in INTERLEAVINGS.items():
            lines = [
                vectors.shuffle(lines[n & ~size], lines[n | size], lower if n & size else upper)
                for n in range(SQUARE)
            ]
        for n, line in zip(INTERLEAVED_COLUMNS, lines, strict=True):
            vectors.store(line, target.at(builder.add(column, INDEX(n)), row))

    return types.void(source, target, types.int64, types.int64), generate
