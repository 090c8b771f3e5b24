"""Follows what torch's memory holds, so that views and in-place operations need no rules."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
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
    """Memory that the recording did not make is an `input`, with the caller's name or a number."""

    def __init__(self, named: dict[str, Tensor]) -> None:
        """Each named tensor must be the whole of its storage."""
        self.arrays: dict[str, Tensor] = {}
        """Each input, flat."""
        self._names = {x.untyped_storage(): name for name, x in named.items()}
        self._inputs: dict[Any, Node] = {}
        self._pieces: WeakKeyDictionary[Any, list[_Piece]] = WeakKeyDictionary()

    def input_name(self, tensor: Tensor) -> str | None:
        self._pieces_of(tensor)
        node = self._inputs.get(tensor.untyped_storage())
        return node and node.attribute

    def read(self, tensor: Tensor) -> View:
        shape = tuple(tensor.shape)
        if not tensor.numel():
            return build.const(0, dtype_of(tensor), shape)
        pieces = self._pieces_of(tensor)
        strides = tidy(shape, tensor.stride())
        start = int(tensor.storage_offset())
        stop = start + 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        piece = next(x for x in reversed(pieces) if x.start < stop and start < x.stop)
        if start < piece.start or stop > piece.stop:
            piece = _Piece(0, _joined(pieces))
            if tensor.untyped_storage() not in self._inputs:
                pieces[:] = [piece]
        value = piece.value.restride(shape, strides, start - piece.start)
        if value.dtype != dtype_of(tensor) and not _are_like_integers(value.dtype, tensor):
            raise NotImplementedError("it reads the bytes of one type as another")
        return build.cast(value, dtype_of(tensor))

    def create(self, tensor: Tensor, value: View) -> None:
        """Give a new tensor its value."""
        size = tensor.untyped_storage().nbytes() // tensor.itemsize
        blank = build.const(0, value.dtype, (size,))
        self._pieces[tensor.untyped_storage()] = [_Piece(0, blank)]
        self.write(tensor, value)

    def write(self, tensor: Tensor, value: View) -> None:
        if not tensor.numel():
            return
        pieces = self._pieces_of(tensor)
        shape = tuple(tensor.shape)
        place = View(value.node, shape, tidy(shape, tensor.stride()), int(tensor.storage_offset()))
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
            self.arrays[name] = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)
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


def _are_like_integers(dtype: str, tensor: Tensor) -> bool:
    return "int" in dtype and dtype.removeprefix("u") == dtype_of(tensor).removeprefix("u")
