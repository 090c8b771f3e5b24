"""Lets a policy play larger or smaller instances than it was trained on, if its weights fit."""

from contextlib import suppress
from typing import Any

import numpy as np

from rollcast.accel.devices import load_backend
from rollcast.accel.graph.ir import arrays_of
from rollcast.agents.bases.neural import NeuralAgent
from rollcast.agents.common.interface import Agent, NamedArrays
from rollcast.agents.data.normalizers import Moments
from rollcast.learner.checkpoints import Checkpoint
from rollcast.learner.restore import check_fits
from rollcast.proto.description import Description
from rollcast.proto.spaces import category_counts, leaf_paths


def is_resized(trained: Description, other: Description) -> bool:
    """Return whether the spaces have the same parts, and some are larger or else some smaller.

    With both, as when two parts swap sizes, weights could fit and mean something else.
    """
    outline, sizes = _outline(trained)
    other_outline, other_sizes = _outline(other)
    if trained.roles or other.roles or outline != other_outline:
        return False
    return bool((other_sizes > sizes).any() != (other_sizes < sizes).any())


def weights_for(agent: Agent, checkpoint: Checkpoint) -> NamedArrays:
    """Return the checkpoint's weights. Raise unless they can play the agent's environment."""
    if isinstance(agent, NeuralAgent) and is_resized(checkpoint.description, agent.description):
        weights = with_resized_statistics(agent, checkpoint.weights)
        with suppress(KeyError, ValueError):
            agent.policy(load_backend(), weights)
            return weights
    check_fits(checkpoint, agent.description)
    return checkpoint.weights


def with_resized_statistics(agent: NeuralAgent, arrays: NamedArrays) -> NamedArrays:
    """Reset each normaliser whose size has changed, unless the policy acts with it."""
    sizes = agent.features.table_sizes
    changed = [name for name in sizes.keys() & arrays if arrays[name].shape[1] != sizes[name]]
    if not (graph := changed and agent.acting_graph()):
        return arrays
    return arrays | {x: Moments(sizes[x]).table for x in changed if x not in arrays_of(graph)}


def _outline(description: Description) -> tuple[Any, np.ndarray]:
    leaves = description.with_max_set_size(1).observation_leaves + description.action_leaves
    paths = leaf_paths(description.observation_space), leaf_paths(description.action_space)
    kinds = [
        (type(x), x.dtype, len(x.shape), np.unique(getattr(x, "start", 0)).tolist()) for x in leaves
    ]
    bounds = [(x.low.min(), x.high.max()) for x in description.action_leaves if hasattr(x, "low")]
    sizes = [size for x in leaves for size in (*x.shape, category_counts(x).sum())]
    return (paths, kinds, bounds, description.stack), np.array(sizes)
