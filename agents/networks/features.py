"""Turns observations into a network's inputs: a vector, then images, then any actions' features."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.accel.network import Encoder
from rollcast.agents.networks.images import image_encoder, image_in
from rollcast.proto.description import Description
from rollcast.proto.spaces import Leaves, category_counts, leaf_index_of, mask_size
from rollcast.runtime.errors import RollcastError

_UNBOUNDED = np.float32(1e30)
_CENTERED_IMAGE_GAIN = 8
"""The network's extra scale for centred images, so that 64 grey levels come to about 1."""
FORBIDDEN = -1e30
"""A forbidden action's score. With -inf, the entropy's 0 * log(0) would be NaN."""


class Features:
    """Sorts an observation's leaves into a network's inputs, and describes their encoders.

    With a user's `network`, every leaf goes into the vector, which is unflattened again for that
    module.
    """

    def __init__(
        self,
        description: Description,
        rescale: bool = False,
        network: str | None = None,
        kwargs: Mapping[str, Any] = {},
        normalize: bool = False,
        center_images: bool = False,
        cnn: str = "nature",
        small_cnn: bool = False,
    ) -> None:
        self.description = description
        self._spaces = description.observation_leaves
        stack = description.stack
        images = {
            index: image_in(space, small_cnn and index != description.mask_leaf)
            for index, space in enumerate(self._spaces)
        }
        self.action_features_leaf = None if network else _checked_action_features_leaf(description)
        """The index of the `action_features` leaf, if there is one."""
        self.features_per_action = 0
        """How many features each action has, if the observation describes each."""
        if self.action_features_leaf is not None:
            self.features_per_action = self._spaces[self.action_features_leaf].shape[1]
            images[self.action_features_leaf] = None
            if len(images) > 1:  # if it is the only leaf, the value head has to read it
                del images[self.action_features_leaf]
        self.images = {index: image for index, image in images.items() if image and not network}
        self.vectors = [
            (i, _LeafFlattener(self._spaces[i], rescale)) for i in images if i not in self.images
        ]
        self.vector_size = stack * sum(vector.size for _, vector in self.vectors)
        self.has_images = any(images.values())
        self.mask_leaf = _checked_mask_leaf(description)
        self.choices = category_counts(description.action_space)
        module = None
        if network:
            from rollcast.agents.networks.own_network import load_user_module  # it loads torch

            module = load_user_module(
                network, kwargs, description, [v.shape for _, v in self.vectors]
            )
        encoders = [Encoder((self.vector_size,), module=module)] if self.vector_size else []
        self.normalized_inputs = {"observation_moments": 0} if normalize and encoders else {}
        """The index of each normalised input, by the name of its statistics in the weights."""
        for index, image in self.images.items():
            scale = byte_scale(self._spaces[index])
            if center_images and scale == 1 / 255:
                self.normalized_inputs[f"image_moments.{len(encoders)}"] = len(encoders)
                scale *= _CENTERED_IMAGE_GAIN
            encoders.append(image_encoder(image, stack, scale, cnn))
        self.encoders = tuple(encoders)
        space = description.observation_space
        one_box = isinstance(space, spaces.Box) and stack == 1
        plain = one_box and not (self.has_images or rescale or network or description.masked)
        self.plain_scale = byte_scale(space) if plain else None
        """The observation's scale factor if it is only flattened and scaled, and otherwise None."""

    def __call__(self, observation: Leaves) -> list[np.ndarray]:
        """Return the network's inputs for [N, stack, ...] leaves."""
        inputs = [vector(observation[index]) for index, vector in self.vectors]
        if len(inputs) > 1:
            inputs = [np.concatenate(inputs, axis=1)]
        for index, image in self.images.items():
            pixels = observation[index]
            if image.channels_last:
                pixels = np.moveaxis(pixels, -1, 2)
            inputs.append(pixels.reshape(len(pixels), -1, *image.shape[1:]))
        if self.action_features_leaf is not None:
            inputs.append(
                observation[self.action_features_leaf][:, -1].astype(np.float32, copy=False)
            )
        return inputs

    def mask(self, observation: Leaves) -> np.ndarray | None:
        """Return [N, choices] flags for the allowed actions, if the environment gives them."""
        if self.mask_leaf is None:
            return None
        latest = observation[self.mask_leaf][:, -1]
        allowed = latest.reshape(len(latest), -1) != 0
        # Something has to be chosen, so a choice with nothing allowed is left unmasked.
        any_allowed = np.logical_or.reduceat(
            allowed, np.cumsum(self.choices) - self.choices, axis=1
        )
        return allowed | ~np.repeat(any_allowed, self.choices, axis=1)


def masked(scores: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    return scores if allowed is None else np.where(allowed, scores, FORBIDDEN)


class _LeafFlattener:
    """Flattens a leaf to float32, with categories one-hot."""

    def __init__(self, space: Any, rescale: bool) -> None:
        self.affine: tuple[Any, Any] | None = None
        if byte_scale(space) != 1:
            self.affine = np.float32(0), np.float32(byte_scale(space))
        elif rescale and space.dtype.kind == "f":
            # Some environments write the largest float for "unbounded".
            bounded = (
                (space.low > -_UNBOUNDED) & (space.high < _UNBOUNDED) & (space.high > space.low)
            )
            low = np.where(bounded, space.low, -1) / 2
            high = np.where(bounded, space.high, 1) / 2
            self.affine = (high + low).astype(np.float32), (1 / (high - low)).astype(np.float32)
        self.offsets = None
        self.shape = space.shape
        counts = category_counts(space)
        if counts.size:
            self.offsets = np.cumsum(counts) - counts - np.ravel(space.start).astype(np.int64)
            self.shape = (int(counts.sum()),)
        self.size = math.prod(self.shape)

    def __call__(self, leaf: np.ndarray) -> np.ndarray:
        if self.offsets is None:
            if self.affine:
                leaf = (leaf - self.affine[0]) * self.affine[1]
            return leaf.reshape(len(leaf), -1).astype(np.float32, copy=False)
        one_hot = np.zeros((*leaf.shape[:2], self.size), np.float32)
        columns = leaf.reshape(*leaf.shape[:2], -1).astype(np.int64) + self.offsets
        np.put_along_axis(one_hot, columns, 1, axis=2)
        return one_hot.reshape(len(leaf), -1)


def _checked_mask_leaf(description: Description) -> int | None:
    leaf = description.mask_leaf
    needed = mask_size(description.action_space)
    if leaf is not None and math.prod(description.observation_leaves[leaf].shape) != needed:
        raise RollcastError(
            f"The observation's action_mask is {description.observation_leaves[leaf]}, but "
            f"{description.action_space} needs {needed} flags. Make it MultiBinary({needed})."
        )
    return leaf


def _checked_action_features_leaf(description: Description) -> int | None:
    leaf = leaf_index_of(description.observation_space, "action_features")
    actions = description.action_space
    if leaf is None or not isinstance(actions, spaces.Discrete):
        return None
    space = description.observation_leaves[leaf]
    if not isinstance(space, spaces.Box) or len(space.shape) != 2 or space.shape[0] != actions.n:
        raise RollcastError(
            f"The observation's action_features is {space}, but {actions} needs a row for each "
            f"action. Make it a Box of shape ({actions.n}, features), or rename it."
        )
    return leaf


def byte_scale(space: Any) -> float:
    """Return the factor that maps a Box of bytes to [0, 1], or 1 for any other space."""
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8
    return 1 / max(1, int(space.high.max())) if is_bytes else 1.0
