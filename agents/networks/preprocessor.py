"""Turns raw observations into the float tensors that an agent's networks are called on.

It is the torch counterpart of `Features` and the normalisers. A test checks that they agree.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollcast.agents.common.interface import NamedArrays
from rollcast.agents.learning.normalizers import CLIP, ImageCenterer, normalizers_for
from rollcast.agents.networks.features import Features, byte_scale
from rollcast.agents.networks.observation import ObservationContext, with_context
from rollcast.proto.spaces import unflatten


class Preprocessor(nn.Module):
    """Makes categories one-hot, scales bytes, and applies the normalisers."""

    keeps_pixels = False
    """Whether an image carries its bytes, for the CPU's kernels, which compare them."""

    def __init__(self, features: Features) -> None:
        super().__init__()
        self._features = features
        self._vectors = dict(features.vectors)
        first_image = len(features.encoders) - len(features.images)
        self._image_inputs = {leaf: first_image + n for n, leaf in enumerate(features.images)}
        for leaf, vector in self._vectors.items():
            if vector.offsets is not None:
                self._add(f"offsets_{leaf}", vector.offsets)
            elif vector.affine:
                self._add(f"shift_{leaf}", vector.affine[0])
                self._add(f"factor_{leaf}", vector.affine[1])
        neutral = {
            name: np.ones((3, math.prod(features.encoders[index].shape)))
            for name, index in features.normalized_inputs.items()
        }
        for name, array in self.statistics(neutral).items():
            self._add(name, array)

    def statistics(self, tables: NamedArrays) -> NamedArrays:
        """Return the values of this module's buffers by name, given the normalisers' tables."""
        features = self._features
        stack = features.description.stack
        normalizers: dict[int, Any] = normalizers_for(features, tables)
        arrays = {}
        if 0 in normalizers and not isinstance(normalizers[0], ImageCenterer):
            start = 0
            for leaf, vector in self._vectors.items():
                span = slice(start, start + stack * vector.size)
                arrays[f"mean_{leaf}"] = normalizers[0].mean[span].reshape(stack, *vector.shape)
                arrays[f"scale_{leaf}"] = normalizers[0].scale[span].reshape(stack, *vector.shape)
                start = span.stop
        for leaf, index in self._image_inputs.items():
            if index in normalizers:
                shape = features.description.observation_leaves[leaf].shape
                half = normalizers[index].half.reshape(stack, *features.images[leaf].shape)
                if features.images[leaf].channels_last:
                    half = np.moveaxis(half, 1, -1)
                arrays[f"half_{leaf}"] = half.reshape(stack, *shape).astype(np.float32)
        return arrays

    def forward(
        self, leaves: Sequence[Tensor], state: Tensor | None = None, first: Tensor | None = None
    ) -> Any:
        """Return the observation for [N, stack, ...] leaves, in the tree that its space has."""
        features = self._features
        description = features.description
        context = ObservationContext(state=state, first=first)
        if len(leaves) > len(description.observation_leaves):
            *leaves, game_state = leaves
            scale = byte_scale(description.critic_state)
            context.critic_state = game_state.flatten(1).float() * scale
        if features.mask_leaf is not None:
            context.allowed = self._allowed(leaves[features.mask_leaf][:, -1])
        if features.action_features_leaf is not None:
            context.action_features = leaves[features.action_features_leaf][:, -1].float()
        tensors = [self._convert(index, leaf) for index, leaf in enumerate(leaves)]
        if description.masked:
            context.info_mask = tensors[-1]
        return with_context(unflatten(description.observation_space, iter(tensors)), context)

    def _convert(self, index: int, leaf: Tensor) -> Tensor:
        dtype = self._features.description.observation_leaves[index].dtype
        if dtype.kind == "u" and leaf.dtype.is_signed:  # as `as_tensor` gives it
            leaf = leaf.view(getattr(torch, dtype.name))
        if index in self._image_inputs:
            return self._image(index, leaf)
        if index in self._vectors:
            leaf = self._vector(index, leaf)
        return self._unstacked(leaf.float())

    def _vector(self, index: int, x: Tensor) -> Tensor:
        buffers: dict[str, Any] = self._buffers
        if f"offsets_{index}" in buffers:
            columns = x.long().unsqueeze(-1).flatten(2) + buffers[f"offsets_{index}"]
            x = torch.zeros(*x.shape[:2], self._vectors[index].size, device=x.device)
            x = x.scatter(2, columns, 1.0)
        x = x.float()
        if f"shift_{index}" in buffers:
            x = (x - buffers[f"shift_{index}"]) * buffers[f"factor_{index}"]
        if f"mean_{index}" in buffers:
            x = ((x - buffers[f"mean_{index}"]) * buffers[f"scale_{index}"]).clamp(-CLIP, CLIP)
        return x

    def _image(self, index: int, pixels: Tensor) -> Tensor:
        if (half := self._buffers.get(f"half_{index}")) is not None:
            pixels = ((pixels.float() / 2).floor() - half).to(torch.int8)
        pixels = self._unstacked(pixels)
        image: Any = pixels.float() * self._features.encoders[self._image_inputs[index]].scale
        if self.keeps_pixels:
            image.rollcast_pixels = pixels
        return image

    def _unstacked(self, x: Tensor) -> Tensor:
        return x.squeeze(1) if self._features.description.stack == 1 else x

    def _allowed(self, flags: Tensor) -> Tensor:
        """Something has to be chosen, so a choice with nothing allowed is left unmasked."""
        parts = (flags.flatten(1).float() != 0).split(self._features.choices.tolist(), 1)
        return torch.cat([part | ~part.any(1, keepdim=True) for part in parts], 1)

    def _add(self, name: str, array: Any) -> None:
        self.register_buffer(name, torch.from_numpy(np.array(array)))
