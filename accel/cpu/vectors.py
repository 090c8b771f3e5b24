"""Helpers for intrinsics that emit LLVM's vector instructions, at the width of this CPU."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

# tanh(x) is within 4e-7 of x * p(x^2) / q(x^2), for x clipped to the limit.
TANH_LIMIT = 8.0
TANH_P = (1.0, 1.344685324e-01, 3.574383231e-03, 2.194033632e-05, 1.529430997e-08)
TANH_Q = (1.0, 4.678018256e-01, 2.617506672e-02, 3.415835327e-04, 8.548411789e-07)

INDEX = ir.IntType(64)
_LANE = ir.IntType(32)
_FLOAT = ir.FloatType()


def tile_shape(triple: str, features: str) -> tuple[int, tuple[int, ...]]:
    """Return the floats in a vector, and the tile widths, in vectors, that the registers hold."""
    flags = features.split(",")
    if "+avx512f" in flags:
        return 16, (4, 2)
    if "+avx" in flags:
        return 8, (2,)
    return 4, ((4, 2) if triple.startswith(("aarch64", "arm64")) else (2,))


class Strided:
    """A 2D array in the code being generated."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self._builder = builder
        self._data = array.data
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        strides = cgutils.unpack_tuple(builder, array.strides)
        self.strides = [builder.ashr(stride, INDEX(2)) for stride in strides]

    def at(self, row: Any, column: Any) -> Any:
        builder = self._builder
        offset = builder.add(
            builder.mul(row, self.strides[0]), builder.mul(column, self.strides[1])
        )
        return builder.gep(self._data, [offset])


class Vectors:
    """Emits operations on vectors of floats. A mask, if there is one, says which lanes exist."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder = builder
        self.lanes = lanes
        self.kind = ir.VectorType(_FLOAT, lanes)

    def constant(self, value: float) -> Any:
        return self.kind([value] * self.lanes)

    def broadcast(self, scalar: Any) -> Any:
        empty = ir.VectorType(scalar.type, self.lanes)(ir.Undefined)
        return self.shuffle(
            self.builder.insert_element(empty, scalar, _LANE(0)), empty, [0] * self.lanes
        )

    def shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(_LANE, self.lanes)(lanes))

    def first_lanes(self, count: Any) -> Any:
        numbers = ir.VectorType(_LANE, self.lanes)(list(range(self.lanes)))
        return self.builder.icmp_signed(
            "<", numbers, self.broadcast(self.builder.trunc(count, _LANE))
        )

    def load(self, pointer: Any, mask: Any = None) -> Any:
        pointer = self.builder.bitcast(pointer, self.kind.as_pointer())
        if mask is None:
            return self.builder.load(pointer, align=4)
        return self._call("masked.load", ".p0", pointer, _LANE(4), mask, self.constant(0))

    def store(self, value: Any, pointer: Any, mask: Any = None) -> None:
        pointer = self.builder.bitcast(pointer, self.kind.as_pointer())
        if mask is None:
            self.builder.store(value, pointer, align=4)
        else:
            self._call("masked.store", ".p0", value, pointer, _LANE(4), mask)

    def prefetch(self, pointer: Any, for_writing: bool) -> None:
        """Ask for a cache line ahead of its use. The address need not be valid."""
        arguments = [pointer, _LANE(int(for_writing)), _LANE(3), _LANE(1)]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
        self.builder.call(function, arguments)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self._call("fmuladd", "", a, b, c)

    def replace(self, x: Any, comparison: str, bound: float) -> Any:
        """Return `bound` where `x` compares so with it, and `x` elsewhere. NaN stays NaN."""
        limit = self.constant(bound)
        return self.builder.select(self.builder.fcmp_ordered(comparison, x, limit), limit, x)

    def tanh(self, x: Any) -> Any:
        x = self.replace(self.replace(x, ">", TANH_LIMIT), "<", -TANH_LIMIT)
        square = self.builder.fmul(x, x)
        numerator = self.builder.fmul(x, self._polynomial(TANH_P, square))
        return self.builder.fdiv(numerator, self._polynomial(TANH_Q, square))

    def _polynomial(self, coefficients: tuple[float, ...], x: Any) -> Any:
        total = self.constant(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = self.multiply_add(total, x, self.constant(coefficient))
        return total

    def _call(self, name: str, suffix: str, *arguments: Any) -> Any:
        result = ir.VoidType() if name == "masked.store" else self.kind
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        name = f"llvm.{name}.v{self.lanes}f32{suffix}"
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)


def matrices_in(context: Any, builder: Any, signature: Any, values: Any) -> list[Strided]:
    pairs = zip(signature.args, values, strict=True)
    return [Strided(context, builder, *pair) for pair in pairs if isinstance(pair[0], types.Array)]
