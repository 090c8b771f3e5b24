"""Turns raw observations into the float tensors that an agent's networks are called on."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollcast.agents.common.observation import ObservationContext, with_context
from rollcast.agents.networks.features import VECTOR_TABLE, Features, byte_scale, set_table
from rollcast.proto.sets import SetLeaves
from rollcast.proto.spaces import unflatten

_CLIP = 10.0
"""The bound at which normalised observations are clipped."""
_VARIANCE_FLOOR = 1e-8


class Preprocessor(nn.Module):
    """Makes categories one-hot, scales bytes, and applies the normalisers."""

    def __init__(self, features: Features) -> None:
        super().__init__()
        self._features = features
        self._vectors = dict(features.vectors) | features.elements
        self._sets = {leaf: one for one in features.description.sets for leaf in one.elements}
        self._columns: dict[str, dict[int, slice]] = defaultdict(dict)
        """The columns of each leaf in each normaliser."""
        for leaf, vector in self._vectors.items():
            columns = self._columns[self._table_name(leaf)]
            start = max((part.stop for part in columns.values()), default=0)
            columns[leaf] = slice(start, start + features.description.stack * vector.size)
            if vector.offsets is not None:
                self._add(f"offsets_{leaf}", vector.offsets)
            elif vector.affine:
                self._add(f"shift_{leaf}", vector.affine[0])
                self._add(f"factor_{leaf}", vector.affine[1])
        for name, size in features.table_sizes.items():
            self._add(name.replace(".", "_"), np.ones((3, size)))

    def tables(self) -> dict[str, Tensor]:
        """Return each normaliser's count, mean and variance, by their name in the weights."""
        return {name: self._table(name) for name in self._features.table_sizes}

    def unnormalized(self, leaves: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return what each normaliser would be given for [N, stack, ...] leaves, as [N, size].

        A set's is [N, elements, size], with NaN for the padding.
        """
        features = self._features
        inputs = {}
        for leaf, name in features.image_tables.items():
            is_last = features.images[leaf].channels_last
            inputs[name] = (leaves[leaf].movedim(-1, 2) if is_last else leaves[leaf]).flatten(1)
        for name in filter(features.table_sizes.__contains__, self._columns):
            parts = [self._floats(n, leaves) for n in self._columns[name]]
            axis = 1 if name == VECTOR_TABLE else 2
            inputs[name] = torch.cat([x.unsqueeze(-1).flatten(axis) for x in parts], axis)
        return inputs

    def forward(
        self, leaves: Sequence[Any], state: Tensor | None = None, first: Tensor | None = None
    ) -> Any:
        """Return the observation for [N, stack, ...] leaves, in the tree that its space has.

        A leaf that is None stays so.
        """
        features = self._features
        description = features.description
        context = ObservationContext(state=state, first=first)
        if len(leaves) > len(description.observation_leaves):
            *leaves, game_state = leaves
            scale = byte_scale(description.critic_state)
            context.critic_state = game_state.flatten(1).float() * scale
        flags = None if features.mask_leaf is None else leaves[features.mask_leaf][:, -1]
        if features.pointed:
            present = _present(features.pointed, leaves, features.actions)
            both = present if flags is None else present & (flags.flatten(1).float() != 0)
            flags = both | (present & ~both.any(1, keepdim=True))
        if flags is not None:
            context.allowed = self._allowed(flags)
        if (index := features.action_features_leaf) is not None and leaves[index] is not None:
            context.action_features = leaves[index][:, -1].float()
        tensors = [None if x is None else self._convert(n, leaves) for n, x in enumerate(leaves)]
        if description.masked:
            context.info_mask = tensors[-1]
        return with_context(unflatten(description.observation_space, iter(tensors)), context)

    def _convert(self, index: int, leaves: Sequence[Tensor]) -> Tensor:
        x = self._typed(index, leaves[index])
        if index in self._features.images:
            return self._image(index, x)
        if index not in self._vectors:
            return self._unstacked(x.float())
        one = self._sets.get(index)
        x = self._vector(index, x[:, 0] if one else x)
        if (name := self._table_name(index)) in self._features.table_sizes:
            shape = -1, *x.shape[2:]
            _, mean, variance = self._table(name)[:, self._columns[name][index]]
            scale = (variance + _VARIANCE_FLOOR).rsqrt().float().view(shape)
            x = ((x - mean.to(x.dtype).view(shape)).float() * scale).clamp(-_CLIP, _CLIP)
        return _padded(one, leaves, x.float(), 0.0) if one else self._unstacked(x.float())

    def _floats(self, index: int, leaves: Sequence[Tensor]) -> Tensor:
        x = self._typed(index, leaves[index])
        if one := self._sets.get(index):
            return _padded(one, leaves, self._vector(index, x[:, 0]), torch.nan)
        return self._vector(index, x)

    def _table_name(self, index: int) -> str:
        return set_table(self._sets[index]) if index in self._sets else VECTOR_TABLE

    def _typed(self, index: int, leaf: Tensor) -> Tensor:
        dtype = self._features.description.observation_leaves[index].dtype
        is_disguised = dtype.kind == "u" and leaf.dtype.is_signed  # as `as_tensor` gives it
        return leaf.view(getattr(torch, dtype.name)) if is_disguised else leaf

    def _vector(self, index: int, x: Tensor) -> Tensor:
        """Scale or one-hot a leaf. A float64 stays one, so a large offset loses no precision."""
        buffers: dict[str, Any] = self._buffers
        if f"offsets_{index}" in buffers:
            columns = x.long().unsqueeze(-1).flatten(2) + buffers[f"offsets_{index}"]
            x = torch.zeros(*x.shape[:2], self._vectors[index].size, device=x.device)
            if index in self._sets:  # its padding may be no category
                columns = columns.clamp(0, x.shape[2] - 1)
            x = x.scatter(2, columns, 1.0)
        x = x if x.dtype == torch.float64 else x.float()
        if f"shift_{index}" in buffers:
            x = (x - buffers[f"shift_{index}"]) * buffers[f"factor_{index}"]
        return x

    def _image(self, index: int, pixels: Tensor) -> Tensor:
        """Scale and centre an image. Centring halves it to stay in bytes, for the CPU's kernels."""
        features = self._features
        if name := features.image_tables.get(index):
            image = features.images[index]
            half = (self._table(name)[1] / 2).floor().float().view(-1, *image.shape)
            half = (half.movedim(1, -1) if image.channels_last else half).reshape(pixels.shape[1:])
            pixels = ((pixels.float() / 2).floor() - half).to(torch.int8)
        return self._unstacked(pixels).float() * features.image_scales[index]

    def _table(self, name: str) -> Tensor:
        return self.get_buffer(name.replace(".", "_"))

    def _unstacked(self, x: Tensor) -> Tensor:
        return x.squeeze(1) if self._features.description.stack == 1 else x

    def _allowed(self, flags: Tensor) -> Tensor:
        """Return the mask as booleans. A choice with nothing allowed is left unmasked."""
        parts = (flags.flatten(1).float() != 0).split(self._features.choices.tolist(), 1)
        return torch.cat([part | ~part.any(1, keepdim=True) for part in parts], 1)

    def _add(self, name: str, array: Any) -> None:
        self.register_buffer(name, torch.from_numpy(np.array(array)))


def _present(one: SetLeaves, leaves: Sequence[Tensor], size: int) -> Tensor:
    """Return [N, size] flags for the places that hold an element."""
    length = leaves[one.length]
    return torch.arange(size, device=length.device) < length


def _padded(one: SetLeaves, leaves: Sequence[Tensor], x: Tensor, padding: float) -> Tensor:
    present = _present(one, leaves, one.size)
    return x.where(present.view(-1, one.size, *[1] * (x.ndim - 2)), padding)
