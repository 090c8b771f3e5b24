"""Draws actions from a policy head's [N, size] outputs, as the torch distributions would.

Rollouts record the raw sample, and `to_action` converts it to the leaves of an action in the
environment's space.
"""

import math
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from rollcast.agents.acting.action_parts import action_parts, has_parts
from rollcast.proto.spaces import Leaves


class Sampler(Protocol):
    def sample(self, params: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """Draw a sample or, without `rng`, take the mode."""

    def to_action(self, sample: np.ndarray) -> Leaves: ...

    def to_sample(self, action: Leaves) -> np.ndarray:
        """Undo `to_action`."""


class CategoricalSampler:
    """One choice from a Discrete space. The parameters are logits."""

    def __init__(self, space: Any) -> None:
        self._space = space
        self._samples_are_actions = space.start == 0 and space.dtype == np.intp

    def sample(self, params: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        if rng:  # the Gumbel-max trick
            params = params + rng.gumbel(size=params.shape)
        return params.argmax(axis=1)

    def to_action(self, sample: np.ndarray) -> Leaves:
        if self._samples_are_actions:
            return (sample,)
        return ((sample + self._space.start).astype(self._space.dtype),)

    def to_sample(self, action: Leaves) -> np.ndarray:
        return action[0].astype(np.intp) - int(self._space.start)


class GaussianSampler:
    """A diagonal Gaussian: means, then log standard deviations. Actions are clipped to the Box."""

    def __init__(self, space: Any) -> None:
        self._space = space
        self._size = math.prod(space.shape)

    def sample(self, params: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        mean = params[:, : self._size]
        if not rng:
            return mean
        log_std = params[:, self._size :]
        return mean + np.exp(log_std) * rng.standard_normal(mean.shape, np.float32)

    def to_action(self, sample: np.ndarray) -> Leaves:
        space = self._space
        action = sample.reshape(len(sample), *space.shape).astype(space.dtype)
        return (np.minimum(np.maximum(action, space.low), space.high),)

    def to_sample(self, action: Leaves) -> np.ndarray:
        return action[0].reshape(-1, self._size).astype(np.float32)


class MultiCategoricalSampler:
    """One independent choice for each entry of a MultiDiscrete."""

    def __init__(self, space: Any) -> None:
        self._space = space
        counts = space.nvec.ravel().tolist()
        spans = (slice(*span) for span in pairwise(accumulate(counts, initial=0)))
        parts = map(CategoricalSampler, map(spaces.Discrete, counts))
        self._parts = list(zip(parts, spans, strict=True))

    def sample(self, params: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        return np.stack([part.sample(params[:, span], rng) for part, span in self._parts], axis=1)

    def to_action(self, sample: np.ndarray) -> Leaves:
        space = self._space
        return ((sample.reshape(-1, *space.shape) + space.start).astype(space.dtype),)

    def to_sample(self, action: Leaves) -> np.ndarray:
        return (action[0] - self._space.start).reshape(len(action[0]), -1).astype(np.intp)


class BernoulliSampler:
    """One logit for each bit of a MultiBinary."""

    def __init__(self, space: Any) -> None:
        self._space = space

    def sample(self, params: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        return params > (rng.logistic(size=params.shape) if rng else 0)

    def to_action(self, sample: np.ndarray) -> Leaves:
        return (sample.reshape(-1, *self._space.shape).astype(self._space.dtype),)

    def to_sample(self, action: Leaves) -> np.ndarray:
        return action[0].reshape(len(action[0]), -1) != 0


class CompositeSampler:
    """An independent draw for each part of a Dict or Tuple."""

    def __init__(self, space: Any) -> None:
        self._parts = [(part, sampler_for(part.space)) for part in action_parts(space)]

    def sample(self, params: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        samples = [
            sampler.sample(np.hstack([params[:, part.outputs], params[:, part.log_stds]]), rng)
            for part, sampler in self._parts
        ]
        return np.column_stack(samples).astype(np.float32)

    def to_action(self, sample: np.ndarray) -> Leaves:
        leaves: Leaves = ()
        for part, sampler in self._parts:
            own = sample[:, part.sample]
            leaves += sampler.to_action(own.astype(np.intp) if part.is_categorical else own)
        return leaves

    def to_sample(self, action: Leaves) -> np.ndarray:
        pairs = zip(self._parts, action, strict=True)
        samples = [sampler.to_sample((leaf,)) for (_, sampler), leaf in pairs]
        return np.column_stack(samples).astype(np.float32)


def sampler_for(space: spaces.Space) -> Sampler:
    if has_parts(space):
        return CompositeSampler(space)
    match space:
        case spaces.Discrete():
            return CategoricalSampler(space)
        case spaces.MultiDiscrete():
            return MultiCategoricalSampler(space)
        case spaces.MultiBinary():
            return BernoulliSampler(space)
    return GaussianSampler(space)
