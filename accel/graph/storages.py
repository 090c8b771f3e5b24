"""Follows what torch's memory holds, so that views and in-place operations need no rules."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from rollcast.accel.graph import build
from rollcast.accel.graph.ir import Graph, Node, View, Write, row_major, tidy


class _Piece(NamedTuple):
    """A run of a storage's elements, which the value has in row-major order."""

    start: int
    value: View

    @property
    def stop(self) -> int:
        return self.start + self.value.size

    def place(self, node: Node) -> View:
        return View(node, self.value.shape, row_major(self.value.shape), self.start)


def dtype_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class Storages:
    """Tracks the value in each torch storage. One that the recording did not make is an `input`."""

    def __init__(self, named: dict[str, Tensor]) -> None:
        """Start with the inputs that have names. Each must be the whole of its storage."""
        self.arrays: dict[str, Tensor] = {}
        """Each input as a flat tensor, by name."""
        self._names = {x.untyped_storage(): name for name, x in named.items()}
        self._inputs: dict[Any, Node] = {}
        self._pieces: WeakKeyDictionary[Any, list[_Piece]] = WeakKeyDictionary()

    def input_name(self, tensor: Tensor) -> str | None:
        self._pieces_of(tensor)
        node = self._inputs.get(tensor.untyped_storage())
        return node.attribute if node else None

    def read(self, tensor: Tensor) -> View:
        shape = tuple(tensor.shape)
        if not tensor.numel():
            return build.const(0, dtype_of(tensor), shape)
        pieces = self._pieces_of(tensor)
        place = _place_of(tensor, pieces[0].value)
        start, stop = place.span
        piece = next(x for x in reversed(pieces) if x.start < stop and start < x.stop)
        if start < piece.start or stop > piece.stop:
            piece = _Piece(0, _joined(pieces))
            if tensor.untyped_storage() not in self._inputs:
                pieces[:] = [piece]
        value = piece.value.restride(shape, place.strides, start - piece.start)
        return build.cast(value, dtype_of(tensor))

    def write(self, tensor: Tensor, value: View) -> None:
        """Give a tensor its value. Memory that has not been seen before is new."""
        storage = tensor.untyped_storage()
        size = storage.nbytes() // tensor.itemsize
        is_new = storage not in self._pieces and tensor.is_contiguous() and size == tensor.numel()
        if is_new and value.shape == tensor.shape:  # as most results are
            self._pieces[storage] = [_Piece(0, build.cast(value, dtype_of(tensor)))]
            return
        blank = build.const(0, dtype_of(tensor), (size,))
        pieces = self._pieces.setdefault(storage, [_Piece(0, blank)])
        place = _place_of(tensor, pieces[0].value)
        shape = place.shape
        value = value.reshape(shape) if value.size == place.size else value
        if np.broadcast_shapes(value.shape, shape) != shape:
            raise NotImplementedError("its result has an unexpected shape")
        value = build.cast(build.cast(value, dtype_of(tensor)), place.dtype)
        order = sorted(range(len(shape)), key=lambda axis: -place.strides[axis])
        place = place.permute(order)
        new = _Piece(place.offset, value.expand(shape).permute(order))
        if place.strides != row_major(place.shape):
            new = _Piece(0, _joined(pieces, (place, new.value)))
        pieces[1:] = [x for x in pieces[1:] if x.start < new.start or x.stop > new.stop]
        pieces.append(new)

    def writes(self) -> Graph:
        """Return all that has been written to the inputs."""
        return tuple(
            Write(piece.place(node), piece.value)
            for storage, node in self._inputs.items()
            for piece in self._pieces[storage][1:]
        )

    def _pieces_of(self, tensor: Tensor) -> list[_Piece]:
        storage = tensor.untyped_storage()
        if storage not in self._pieces:
            name = self._names.get(storage, str(len(self.arrays)))
            self.arrays[name] = tensor.new_empty(0).set_(storage)
            node = Node("input", (), (self.arrays[name].numel(),), dtype_of(tensor), name)
            self._inputs[storage] = node
            self._pieces[storage] = [_Piece(0, node.whole)]
        return self._pieces[storage]


def _joined(pieces: list[_Piece], *more: tuple[View, View]) -> View:
    """Return the whole storage as one value. The first piece covers it, and so may a later one."""
    size = pieces[0].value.size
    first = max(n for n, piece in enumerate(pieces) if piece.value.size == size)
    frame = build.frame((size,)).node
    placed = [(piece.place(frame), piece.value) for piece in pieces[first:]]
    placed += [(place._replace(node=frame), value) for place, value in more]
    return build.assemble((size,), pieces[0].value.dtype, placed)


def _place_of(tensor: Tensor, whole: View) -> View:
    """Return where a tensor lies among its storage's elements."""
    shape = tuple(tensor.shape)
    place = View(whole.node, shape, tidy(shape, tensor.stride()), int(tensor.storage_offset()))
    if whole.dtype.removeprefix("u") != dtype_of(tensor).removeprefix("u"):
        raise NotImplementedError("it takes the bytes of one type as another")
    if place.span[1] > whole.size:
        raise NotImplementedError("a tensor has been resized")
    return place
