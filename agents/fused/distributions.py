"""Action distributions, with their gradients written out so that dense agents need no autograd.

`params` is a policy head's [N, size] output. `sample` is what a rollout recorded.
"""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import spaces

from rollcast.agents.acting.action_parts import action_parts

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
LOG_STD_RANGE = -20.0, 2.0
"""The bounds on a squashed Gaussian's log standard deviation."""


class LogProbAndEntropy(NamedTuple):
    log_prob: np.ndarray
    entropy: np.ndarray
    backward: Callable[[np.ndarray, float], np.ndarray]
    """Maps a loss's gradients for `log_prob` ([N]) and each `entropy` to that for `params`."""


class Distribution(Protocol):
    units: int
    """The number of parameters that depend on the observation."""
    constants: int
    """The number of parameters that do not, such as log standard deviations. They come last."""

    def evaluate(self, params: np.ndarray, sample: np.ndarray) -> LogProbAndEntropy: ...


class Categorical:
    """One choice from a Discrete space. The parameters are logits."""

    constants = 0

    def __init__(self, space: Any) -> None:
        self.units = int(space.n)
        self.counts = [self.units]

    def evaluate(self, params: np.ndarray, sample: np.ndarray) -> LogProbAndEntropy:
        # Transposed, because NumPy is slow to reduce along a short last axis.
        logits = np.ascontiguousarray(params.T)
        logits = logits - logits.max(axis=0)
        log_p = logits - np.log(np.exp(logits).sum(axis=0))
        p = np.exp(log_p)
        chosen = sample == np.arange(self.units)[:, None]
        entropy = -(p * log_p).sum(axis=0)

        def backward(d_log_prob: np.ndarray, d_entropy: float) -> np.ndarray:
            return (d_log_prob * (chosen - p) - d_entropy * p * (log_p + entropy)).T

        return LogProbAndEntropy((log_p * chosen).sum(axis=0), entropy, backward)


class Gaussian:
    """A diagonal Gaussian: means, then log standard deviations. Actions are clipped to the Box."""

    def __init__(self, space: Any) -> None:
        self.units = math.prod(space.shape)
        self.constants = self.units

    def evaluate(self, params: np.ndarray, sample: np.ndarray) -> LogProbAndEntropy:
        mean = params[:, : self.units]
        log_std = params[:, self.units :]
        inverse_std = np.exp(-log_std)
        z = (sample - mean) * inverse_std
        normalizer = (log_std + LOG_SQRT_2PI).sum(axis=1)

        def backward(d_log_prob: np.ndarray, d_entropy: float) -> np.ndarray:
            slope = d_log_prob[:, None]
            return np.concatenate(
                [slope * z * inverse_std, slope * (z * z - 1) + d_entropy], axis=1
            )

        log_prob = -0.5 * (z * z).sum(axis=1) - normalizer
        entropy = normalizer + self.units / 2
        return LogProbAndEntropy(log_prob, entropy, backward)


class MultiCategorical:
    """One independent choice for each entry of a MultiDiscrete."""

    constants = 0

    def __init__(self, space: Any) -> None:
        counts = space.nvec.ravel().tolist()
        spans = (slice(*span) for span in pairwise(accumulate(counts, initial=0)))
        self._parts = list(zip(map(Categorical, map(spaces.Discrete, counts)), spans, strict=True))
        self.counts = counts
        self.units = sum(counts)

    def evaluate(self, params: np.ndarray, sample: np.ndarray) -> LogProbAndEntropy:
        results = [
            p.evaluate(params[:, span], sample[:, i]) for i, (p, span) in enumerate(self._parts)
        ]
        log_probs, entropies, backwards = zip(*results, strict=True)

        def backward(d_log_prob: np.ndarray, d_entropy: float) -> np.ndarray:
            return np.concatenate([back(d_log_prob, d_entropy) for back in backwards], axis=1)

        return LogProbAndEntropy(np.sum(log_probs, axis=0), np.sum(entropies, axis=0), backward)


class Bernoulli:
    """One logit for each bit of a MultiBinary."""

    constants = 0

    def __init__(self, space: Any) -> None:
        self.units = math.prod(space.shape)

    def evaluate(self, params: np.ndarray, sample: np.ndarray) -> LogProbAndEntropy:
        normalizer = np.logaddexp(0, params)
        p = np.exp(params - normalizer)

        def backward(d_log_prob: np.ndarray, d_entropy: float) -> np.ndarray:
            return d_log_prob[:, None] * (sample - p) - d_entropy * params * p * (1 - p)

        log_prob = sample * params - normalizer
        entropy = normalizer - p * params
        return LogProbAndEntropy(log_prob.sum(axis=1), entropy.sum(axis=1), backward)


class Composite:
    """An independent distribution for each part of a Dict or Tuple."""

    def __init__(self, space: Any) -> None:
        self._parts = [(x, distribution_for(x.space)(x.space)) for x in action_parts(space)]
        self.units = sum(part.units for _, part in self._parts)
        self.constants = sum(part.constants for _, part in self._parts)

    def evaluate(self, params: np.ndarray, sample: np.ndarray) -> LogProbAndEntropy:
        columns = [np.r_[layout.outputs, layout.log_stds] for layout, _ in self._parts]
        results = [
            part.evaluate(params[:, own], sample[:, layout.sample])
            for (layout, part), own in zip(self._parts, columns, strict=True)
        ]
        log_probs, entropies, backwards = zip(*results, strict=True)

        def backward(d_log_prob: np.ndarray, d_entropy: float) -> np.ndarray:
            d_params = np.empty_like(params)
            for own, back in zip(columns, backwards, strict=True):
                d_params[:, own] = back(d_log_prob, d_entropy)
            return d_params

        return LogProbAndEntropy(np.sum(log_probs, axis=0), np.sum(entropies, axis=0), backward)


def distribution_for(space: spaces.Space) -> Any:
    """Return the class of distribution over a space, or None if there is none."""
    match space:
        case spaces.Dict() | spaces.Tuple():
            return Composite
        case spaces.Discrete():
            return Categorical
        case spaces.MultiDiscrete():
            return MultiCategorical
        case spaces.MultiBinary():
            return Bernoulli
        case spaces.Box() if np.issubdtype(space.dtype, np.floating):
            return Gaussian
    return None
