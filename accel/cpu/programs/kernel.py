"""Kernels that a program calls by address, with arguments that were laid out beforehand.

A kernel is a Numba function of a `Block`, and then of arrays and numbers, typed by annotations.
Kernels never call each other, so each is compiled once, however many programs use it.
"""

import inspect
from types import FunctionType
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import cfunc, njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from rollcast.accel.cpu.compiler import OPTIONS, versioned

Matrix = Annotated[np.ndarray, types.float32[:, ::1]]
Vector = Annotated[np.ndarray, types.float32[::1]]
Integers = Annotated[np.ndarray, types.int64[::1]]
Doubles = Annotated[np.ndarray, types.float64[::1]]
DoubleMatrix = Annotated[np.ndarray, types.float64[:, ::1]]

_NUMBERS = {int: types.int64, float: types.float64}
_WORDS = 5
"""An argument is its address, its strides by thread and by shard, and up to two dimensions."""
# Kernels allocate nothing, so they need no reference counts.
_OPTIONS = {"error_model": OPTIONS["error_model"], "fastmath": OPTIONS["fastmath"], "_nrt": False}


class Block(NamedTuple):
    """The rows that one call of a kernel works on."""

    thread: int
    shard: int
    update: int
    """The update's number in the burst."""
    batch_rows: int
    first: int
    """The block's first row in its batch."""
    position: int
    """The block's first row, counting those of the burst's earlier batches."""
    rows: int
    continues: int
    """1 if the shard had an earlier block, whose sums this one adds to."""


class Copies(NamedTuple):
    """An argument of which each thread, or else each shard, has its own copy."""

    copies: np.ndarray
    per_shard: bool = False

    def part(self, index: int | slice) -> "Copies":
        """Return the same part of every copy."""
        return self._replace(copies=self.copies[:, index])


class Call(NamedTuple):
    address: int
    words: np.ndarray
    arrays: list[np.ndarray]
    """The arrays that `words` points into, which must be kept alive."""


class Kernel:
    """A decorator that compiles a kernel. Calling the result returns a `Call` for a program.

    A number may be given as a 0-d array, which is read anew at each call.
    """

    def __init__(self, function: Any) -> None:
        self._name = function.__name__
        annotations = [x.annotation for x in inspect.signature(function).parameters.values()]
        self._kinds = [_NUMBERS.get(x) or x.__metadata__[0] for x in annotations[1:]]
        # Numba cannot cache a closure over functions, so the entry finds them among its globals.
        names = {
            "__name__": function.__module__,
            "_function": njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function),
            "_unpack": _unpacker(self._kinds),
        }
        code = _entry.__code__.replace(co_filename=function.__code__.co_filename)
        entry = FunctionType(code, names)
        entry.__qualname__ = f"{function.__name__}_entry"
        words = types.CPointer(types.int64)
        self._compiled = cfunc(types.void(words, words), cache=True, **_OPTIONS)(versioned(entry))

    def __call__(self, *arguments: Any) -> Call:
        words = np.zeros((len(arguments), _WORDS), np.int64)
        arrays = []
        for row, argument, kind in zip(words, arguments, self._kinds, strict=True):
            is_array = isinstance(kind, types.Array)
            dtype = as_dtype(kind.dtype if is_array else kind)
            if isinstance(argument, Copies):
                row[2 if argument.per_shard else 1] = argument.copies.strides[0]
                array = argument.copies[0]
            else:
                array = argument if isinstance(argument, np.ndarray) else np.array(argument, dtype)
            dimensions = kind.ndim if is_array else 0
            if array.dtype != dtype or array.ndim != dimensions or not array.flags.c_contiguous:
                raise TypeError(f"{self._name} takes {kind}, not {array.dtype} {array.shape}")
            row[0] = array.ctypes.data
            row[3 : 3 + dimensions] = array.shape
            arrays.append(array)
        return Call(self._compiled.address, words, arrays)


_function: Any = None
_unpack: Any = None


def _entry(block: Any, words: Any) -> None:
    _function(*_unpack(block, words))


def _unpacker(kinds: list[Any]) -> Any:
    """Return an intrinsic that reads a block, and arguments of these types, from memory."""
    block_kind = types.NamedUniTuple(types.int64, len(Block._fields), Block)
    result = types.Tuple([block_kind, *kinds])

    def generate(context: Any, builder: Any, signature: Any, pointers: Any) -> Any:
        def read(pointer: Any, first: int, count: int) -> list[Any]:
            return [builder.load(cgutils.gep(builder, pointer, first + n)) for n in range(count)]

        fields = read(pointers[0], 0, len(Block._fields))
        block = Block(*fields)
        values = [context.make_tuple(builder, block_kind, fields)]
        for index, kind in enumerate(kinds):
            address, by_thread, by_shard, *shape = read(pointers[1], index * _WORDS, _WORDS)
            address = builder.add(address, builder.mul(by_thread, block.thread))
            address = builder.add(address, builder.mul(by_shard, block.shard))
            values.append(_value_at(context, builder, kind, address, shape))
        return context.make_tuple(builder, result, values)

    def unpack(_: Any, block: Any, words: Any) -> Any:
        return result(block, words), generate

    return intrinsic(unpack)


def _value_at(context: Any, builder: Any, kind: Any, address: Any, shape: list[Any]) -> Any:
    if not isinstance(kind, types.Array):
        return builder.load(builder.inttoptr(address, context.get_data_type(kind).as_pointer()))
    array = context.make_array(kind)(context, builder)
    size = context.get_constant(types.intp, kind.dtype.bitwidth // 8)
    context.populate_array(
        array,
        data=builder.inttoptr(address, array.data.type),
        shape=shape[: kind.ndim],
        strides=[builder.mul(shape[1], size), size][-kind.ndim :],
        itemsize=size,
        meminfo=None,
    )
    return array._getvalue()
