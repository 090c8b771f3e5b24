"""Where each part of a Dict or Tuple action lies, in a policy head's outputs and in a sample.

The outputs have each part's logits or means in turn, and then each Box's log standard deviations.
A sample has each part's numbers in turn, all as floats.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollcast.proto.spaces import Leaves, leaf_spaces, mask_size


class ActionPart(NamedTuple):
    space: Any
    outputs: slice
    log_stds: slice
    """The part's log standard deviations among the outputs. Only a Box has any."""
    sample: slice | int
    """The part's columns in a sample. A Discrete part has one index, since its samples are [N]."""

    @property
    def is_categorical(self) -> bool:
        return bool(mask_size(self.space))


def has_parts(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def action_parts(space: spaces.Space) -> list[ActionPart]:
    leaves = leaf_spaces(space)
    widths = [mask_size(leaf) or math.prod(leaf.shape) for leaf in leaves]
    parts = []
    output = 0
    column = 0
    log_std = sum(widths)
    for leaf, width in zip(leaves, widths, strict=True):
        size = math.prod(leaf.shape)
        stds = size if isinstance(leaf, spaces.Box) else 0
        sample = column if isinstance(leaf, spaces.Discrete) else slice(column, column + size)
        outputs = slice(output, output + width)
        parts.append(ActionPart(leaf, outputs, slice(log_std, log_std + stds), sample))
        output += width
        column += size
        log_std += stds
    return parts


def to_sample(space: Any, action: Leaves) -> np.ndarray:
    """Convert a batch of the environment's actions to samples of the policy's distribution."""
    if has_parts(space):
        pairs = zip(leaf_spaces(space), action, strict=True)
        return np.column_stack([to_sample(x, (leaf,)) for x, leaf in pairs]).astype(np.float32)
    if isinstance(space, spaces.Discrete):
        return action[0].astype(np.intp) - int(space.start)
    rows = action[0].reshape(len(action[0]), -1)
    if isinstance(space, spaces.MultiDiscrete):
        return rows.astype(np.intp) - space.start.ravel().astype(np.intp)
    return rows != 0 if isinstance(space, spaces.MultiBinary) else rows.astype(np.float32)
