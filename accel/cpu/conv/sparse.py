"""A matrix product that skips the zeros of its left operand.

ReLU leaves about half of a new network's activations and gradients at zero, and more of a trained
one's. Each nonzero costs little more here than each element does in a dense product.
"""

from functools import reduce
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rollcast.accel.cpu.code.machine import vectors_for
from rollcast.accel.cpu.conv.vectors import INDEX, Vectors, matrices_in
from rollcast.accel.cpu.numba_cache import OPTIONS
from rollcast.runtime.installation.jit import njit

PANEL = 64
"""The columns of the result that are summed in registers at a time."""
_END = 0xFFFF
"""The entry that ends a list. With a count, LLVM would unroll the loop and mispredict exits."""
_SUMS_IN_FLIGHT = 8
"""The vector registers that must be summed into independently to keep a core busy.

A panel takes at least four, so the loop reads at most two entries of a list at a time.
"""


@njit("u2[:, ::1](i8, i8)", **OPTIONS)
def empty_lists(rows: int, columns: int) -> np.ndarray:
    """Return room for `list_nonzeros` to describe a matrix of this shape."""
    return np.empty((rows, columns + 2), np.uint16)


@njit("void(f4[:, ::1], u2[:, ::1])", **OPTIONS)
def list_nonzeros(a: np.ndarray, nonzeros: np.ndarray) -> None:
    """Write the columns of each row's nonzeros, and then `_END` twice. NaN is nonzero."""
    for row in range(len(a)):
        end = np.uint64(0)
        for column in range(a.shape[1]):
            nonzeros[row, end] = column  # always written, since a branch would be mispredicted
            end += np.uint64(a[row, column] != 0)
        nonzeros[row, end] = _END
        nonzeros[row, end + np.uint64(1)] = _END


@intrinsic
def _add_panel(
    _: Any, a: Any, nonzeros: Any, b: Any, out: Any, a_row: Any, out_row: Any, column: Any
) -> Any:
    """Add `a[a_row] @ b` to `out[out_row]`, in the panel that starts at `column`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        a, nonzeros, b, out = matrices = matrices_in(context, builder, signature, values)
        for matrix in matrices:
            matrix.strides = [matrix.shape[1], INDEX(1)]
        a_row, out_row, column = values[4:]
        triple, _, features = context.codegen().magic_tuple()
        lanes, _ = vectors_for(triple, features)
        vectors = Vectors(builder, PANEL)  # LLVM splits them among registers
        starts = [vectors.load(out.at(out_row, column))]
        starts += [vectors.constant(0)] * (_SUMS_IN_FLIGHT * lanes // PANEL - 1)
        sums = [cgutils.alloca_once_value(builder, start) for start in starts]
        done = builder.append_basic_block()
        with cgutils.for_range_slice(builder, INDEX(0), INDEX(_END), INDEX(len(sums))) as (at, _):
            listed = [
                builder.zext(builder.load(nonzeros.at(a_row, builder.add(at, INDEX(n)))), INDEX)
                for n in range(len(sums))
            ]
            with builder.if_then(builder.icmp_unsigned("==", listed[0], INDEX(_END))):
                builder.branch(done)
            for entry, total in zip(listed, sums, strict=True):
                # Past the end, zero times a listed row is added, so that the loop has one exit.
                is_end = builder.icmp_unsigned("==", entry, INDEX(_END))
                inner = builder.select(is_end, listed[0], entry)
                value = builder.load(a.at(a_row, inner))
                left = vectors.broadcast(builder.select(is_end, value.type(0), value))
                right = vectors.load(b.at(inner, column))
                builder.store(vectors.multiply_add(left, right, builder.load(total)), total)
        builder.unreachable()
        builder.position_at_end(done)
        vectors.store(reduce(builder.fadd, map(builder.load, sums)), out.at(out_row, column))

    return types.void(a, nonzeros, b, out, types.int64, types.int64, types.int64), generate


@njit("void(f4[:, ::1], u2[:, ::1], i4[:], f4[:, ::1], f4[:, ::1])", **OPTIONS)
def add_sparse_product(
    a: np.ndarray, nonzeros: np.ndarray, rows: np.ndarray, b: np.ndarray, out: np.ndarray
) -> None:
    """Add `a[rows] @ b` to the first rows of `out`, in as many whole panels as `out` has."""
    for column in range(0, out.shape[1] - PANEL + 1, PANEL):
        for index in range(len(rows)):
            _add_panel(a, nonzeros, b, out, rows[index], index, column)
