"""Draws actions from a policy head's [N, size] outputs, as the torch distributions would.

Rollouts record the raw sample, and `to_action` converts it to an action in the environment's space.
"""

import math
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces


class Sampler(Protocol):
    def sample(self, params: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """Draw a sample or, without `rng`, take the mode."""

    def to_action(self, sample: np.ndarray) -> np.ndarray: ...


class CategoricalSampler:
    """One choice from a Discrete space. The parameters are logits."""

    def __init__(self, space: Any) -> None:
        self._space = space
        self._samples_are_actions = space.start == 0 and space.dtype == np.intp

    def sample(self, params: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        if rng:  # the Gumbel-max trick
            params = params + rng.gumbel(size=params.shape)
        return params.argmax(axis=1)

    def to_action(self, sample: np.ndarray) -> np.ndarray:
        if self._samples_are_actions:
            return sample
        return (sample + self._space.start).astype(self._space.dtype)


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

    def to_action(self, sample: np.ndarray) -> np.ndarray:
        space = self._space
        action = sample.reshape(len(sample), *space.shape).astype(space.dtype)
        return np.minimum(np.maximum(action, space.low), space.high)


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

    def to_action(self, sample: np.ndarray) -> np.ndarray:
        space = self._space
        return (sample.reshape(-1, *space.shape) + space.start).astype(space.dtype)


class BernoulliSampler:
    """One logit for each bit of a MultiBinary."""

    def __init__(self, space: Any) -> None:
        self._space = space

    def sample(self, params: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        return params > (rng.logistic(size=params.shape) if rng else 0)

    def to_action(self, sample: np.ndarray) -> np.ndarray:
        return sample.reshape(-1, *self._space.shape).astype(self._space.dtype)


def sampler_for(space: spaces.Space) -> Sampler:
    match space:
        case spaces.Discrete():
            return CategoricalSampler(space)
        case spaces.MultiDiscrete():
            return MultiCategoricalSampler(space)
        case spaces.MultiBinary():
            return BernoulliSampler(space)
    return GaussianSampler(space)
