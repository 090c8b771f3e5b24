"""Lays modules' trainable parameters out in one flat float32 buffer."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Entry(NamedTuple):
    parameter: nn.Parameter
    axes: tuple[int, ...]
    """The order of the parameter's axes in the buffer."""


def trainable(modules: Iterable[nn.Module]) -> list[Entry]:
    """Return the parameters that require a gradient, in order. One that is shared comes once."""
    found: dict[int, Entry] = {}
    for module in (inner for outer in modules for inner in outer.modules()):
        for name, parameter in module.named_parameters(recurse=False):
            axes = getattr(module, f"{name}_axes", tuple(range(parameter.ndim)))
            if parameter.requires_grad:
                found.setdefault(id(parameter), Entry(parameter, axes))
    return list(found.values())


def size_of(entries: Sequence[Entry]) -> int:
    return sum(entry.parameter.numel() for entry in entries)


def pack(entries: Sequence[Entry], tensors: Sequence[Tensor] | None = None) -> Tensor:
    """Return a new buffer that holds the parameters, or `tensors` of the same shapes."""
    tensors = tensors or [entry.parameter.detach() for entry in entries]
    pairs = zip(entries, tensors, strict=True)
    parts = [(x.permute(axes) if x.ndim > 1 else x).reshape(-1) for (_, axes), x in pairs]
    return torch.cat(parts) if parts else torch.empty(0)


def views(entries: Sequence[Entry], flat: Tensor) -> Iterator[Tensor]:
    """Yield each parameter's part of the buffer, in the parameter's shape."""
    parts = flat.split([entry.parameter.numel() for entry in entries])
    for (parameter, axes), part in zip(entries, parts, strict=True):
        stored = part.view([parameter.shape[axis] for axis in axes])
        yield stored.permute([axes.index(axis) for axis in range(len(axes))])


def load(entries: Sequence[Entry], flat: Tensor) -> None:
    """Copy the buffer's values into the parameters."""
    for entry, view in zip(entries, views(entries, flat), strict=True):
        entry.parameter.detach().copy_(view)


def bind(entries: Sequence[Entry], flat: Tensor) -> None:
    """Make each parameter a view of the buffer, so that it takes the buffer's values."""
    for entry, view in zip(entries, views(entries, flat), strict=True):
        entry.parameter.data = view
