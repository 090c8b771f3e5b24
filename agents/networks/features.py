"""Sorts observations into a network's inputs: a vector, images, sets and actions' features."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.agents.common.settings import NeuralConfig
from rollcast.agents.networks.images import image_in
from rollcast.agents.networks.own_network import load_user_module
from rollcast.proto.description import Description
from rollcast.proto.sets import SetLeaves, sets_in
from rollcast.proto.spaces import (
    MASK_KEY,
    category_counts,
    leaf_index_of,
    leaf_spaces,
    mask_size,
    parts_of,
    short_repr,
)
from rollcast.runtime.errors import RollcastError

HIDDEN = 64, 64
VECTOR_TABLE = "observation_moments"
_UNBOUNDED = np.float32(1e30)
_CENTERED_IMAGE_GAIN = 8
"""The network's extra scale for centred images, so that 64 grey levels come to about 1."""


class Features:
    """Sorts an observation's leaves into a network's inputs.

    With a user's `network`, every leaf goes into the vector, which is unflattened again for that
    module.
    """

    def __init__(self, description: Description, config: NeuralConfig) -> None:
        self.config = config
        network = config.network
        rescale = config.rescale_observations
        self.description = description
        self._parts: dict[tuple[Any, ...], Features] = {}
        self._spaces = description.observation_leaves
        stack = description.stack
        self.elements: dict[int, _VectorLeaf] = {}
        """For each leaf of a set's elements, how one element's part becomes floats."""
        sizes = {}
        for one, sequence in sets_in(description.observation_space).items():
            leaves = [_VectorLeaf(x, rescale) for x in leaf_spaces(sequence.feature_space)]
            self.elements |= zip(one.elements, leaves, strict=True)
            sizes[one] = sum(leaf.size for leaf in leaves)
        self.set_inputs = {} if network else sizes
        """The number of floats in an element of each set that is read by attention."""
        self.pointed = next((x for x in self.set_inputs if _name(x) == config.points_at), None)
        """The set whose elements the actions choose."""
        # With `points_at`, a mask's flags go with the elements, so any number of them fits.
        apart: set[int | None] = {*self.elements, *(one.length for one in sizes)}
        apart |= {description.mask_leaf} if config.points_at else set()
        images = {
            index: image_in(space, config.small_cnn and index != description.mask_leaf)
            for index, space in enumerate(self._spaces)
            if index not in apart
        }
        is_described = not (network or config.points_at)
        self.action_features_leaf = (
            _checked_action_features_leaf(description) if is_described else None
        )
        """The index of the `action_features` leaf, if there is one."""
        self.features_per_action = config.set_width if self.pointed else 0
        """How many features each action has, if the observation describes each."""
        if self.action_features_leaf is not None:
            self.features_per_action = self._spaces[self.action_features_leaf].shape[1]
            images[self.action_features_leaf] = None
            if len(images) > 1 or sizes:  # if it is the only leaf, the value head has to read it
                del images[self.action_features_leaf]
        self.images = {index: image for index, image in images.items() if image and not network}
        self.vectors = [
            (i, _VectorLeaf(self._spaces[i], rescale)) for i in images if i not in self.images
        ]
        self.vector_size = stack * sum(vector.size for _, vector in self.vectors)
        self.flat_shapes = {index: vector.shape for index, vector in self.vectors}
        """The leaves that the first encoder is given as one vector, in their order."""
        for one in sizes if network else ():
            own = {n: (one.size, *self.elements[n].shape) for n in one.elements}
            self.flat_shapes = dict(sorted((self.flat_shapes | own | {one.length: ()}).items()))
        self.has_images = any(images.values())
        self.mask_leaf = _checked_mask_leaf(description)
        self.choices = category_counts(description.action_space)
        self.actions = mask_size(description.action_space)
        self.own_network: tuple[Any, int] | None = None
        """A function that builds the user's `network` from a seed, and its output's width."""
        normalizes = getattr(config, "normalize_observations", False)
        widths = {VECTOR_TABLE: self.vector_size} | {set_table(x): n for x, n in sizes.items()}
        self.table_sizes = {name: width for name, width in widths.items() if normalizes and width}
        """How many features each normaliser has, by the name of its statistics in the weights."""
        self.image_tables: dict[int, str] = {}
        self.image_scales: dict[int, float] = {}
        for number, (leaf, image) in enumerate(self.images.items(), bool(self.vector_size)):
            self.image_scales[leaf] = byte_scale(self._spaces[leaf])
            if getattr(config, "center_images", False) and self.image_scales[leaf] == 1 / 255:
                self.image_tables[leaf] = f"image_moments.{number}"
                self.table_sizes[self.image_tables[leaf]] = stack * math.prod(image.shape)
                self.image_scales[leaf] *= _CENTERED_IMAGE_GAIN
        space = description.observation_space
        one_box = isinstance(space, spaces.Box) and stack == 1
        plain = one_box and not (self.has_images or rescale or network or description.masked)
        self.plain_scale = byte_scale(space) if plain else None
        """The observation's scale factor if it is only flattened and scaled, and otherwise None."""

    def for_keys(self, setting: str) -> "Features":
        """Return the inputs of a network that reads the keys in `policy_keys` or `critic_keys`.

        The same keys give the same object, and only then may two networks share an encoder.
        """
        config = self.config
        description = with_only_keys(self.description, config, setting)
        keys = tuple(parts_of(description.observation_space))
        if keys not in self._parts:
            part = self._parts[keys] = Features(description, config)
            if config.network:
                shapes = list(part.flat_shapes.values())
                part.own_network = load_user_module(
                    config.network, config.network_kwargs, description, shapes, config.save_frozen
                )
        if setting == "policy_keys" and config.points_at:
            _check_pointing(self._parts[keys])
        return self._parts[keys]

    def hidden_sizes(self, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """Return the configured widths of a head's hidden layers, or else `default`.

        Without one, a head has no hidden layers after a CNN or a user's network.
        """
        if self.config.hidden is not None:
            return self.config.hidden
        return default or (() if self.has_images or self.config.network else HIDDEN)


def with_only_keys(description: Description, config: NeuralConfig, setting: str) -> Description:
    """Return the description with only the keys in this setting, in the space's own order."""
    space = description.observation_space
    if not (keys := getattr(config, setting)):
        return description
    if not isinstance(space, spaces.Dict):
        raise RollcastError(
            f"agent.{setting} chooses among the keys of a Dict observation, and this one is "
            f"{short_repr(space)}. Leave it out."
        )
    if unknown := [key for key in keys if key not in space.spaces]:
        raise RollcastError(
            f"agent.{setting} has {unknown[0]!r}, which is not in the observation. Its keys are "
            f"{', '.join(map(str, space))}."
        )
    has_mask = MASK_KEY in space.spaces and mask_size(description.action_space)
    if setting == "policy_keys" and has_mask and MASK_KEY not in keys:
        raise RollcastError(
            f"The policy needs {MASK_KEY} to know which actions are allowed. Add it to "
            "agent.policy_keys."
        )
    kept = spaces.Dict([(key, part) for key, part in space.items() if key in keys])
    return replace(description, observation_space=kept)


class _VectorLeaf:
    """How a leaf becomes a vector of floats: scaled, or with its categories one-hot."""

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


def set_table(one: SetLeaves) -> str:
    """Return the name of a set's statistics in the weights."""
    return f"set_moments.{one.length}"


def _name(one: SetLeaves) -> str:
    return ".".join(map(str, one.path)) or "observation"


def _check_pointing(features: Features) -> None:
    actions = features.description.action_space
    if not (features.pointed and isinstance(actions, spaces.Discrete)):
        names = ", ".join(map(_name, features.set_inputs)) or "none"
        raise RollcastError(
            f"agent.points_at={features.config.points_at} needs Discrete actions, and a Sequence "
            "of that name which the policy reads, with no agent.network. The actions are "
            f"{short_repr(actions)}, and such Sequences are: {names}."
        )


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
