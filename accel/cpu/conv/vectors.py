"""Helpers for intrinsics that emit LLVM's vector instructions, at the width of this CPU."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

INDEX = ir.IntType(64)
_LANE = ir.IntType(32)
_FLOAT = ir.FloatType()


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

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self._call("fmuladd", "", a, b, c)

    def _call(self, name: str, suffix: str, *arguments: Any) -> Any:
        result = ir.VoidType() if name == "masked.store" else self.kind
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        name = f"llvm.{name}.v{self.lanes}f32{suffix}"
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)


def matrices_in(context: Any, builder: Any, signature: Any, values: Any) -> list[Strided]:
    pairs = zip(signature.args, values, strict=True)
    return [Strided(context, builder, *pair) for pair in pairs if isinstance(pair[0], types.Array)]
