"""Distributions over actions, with the methods of `torch.distributions`.

`log_prob` and `entropy` give one number for each row. Unlike torch's own, these check no values,
so they never make a GPU wait for the host.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn.functional import softplus

from rollcast.agents.common.action_parts import action_parts, has_parts
from rollcast.agents.common.observation import FORBIDDEN

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Categorical:
    """A categorical distribution, from [N, choices] logits and any flags for allowed choices."""

    def __init__(self, logits: Tensor, allowed: Tensor | None = None) -> None:
        self.logits = logits if allowed is None else logits.masked_fill(~allowed, FORBIDDEN)

    @cached_property
    def _log_probs(self) -> Tensor:
        """The log-probabilities as [choices, N], since a CPU reduces a short last axis slowly."""
        return self.logits.T.log_softmax(0)

    @property
    def log_probs(self) -> Tensor:
        return self._log_probs.T

    @property
    def probs(self) -> Tensor:
        return self._log_probs.exp().T

    @property
    def mode(self) -> Tensor:
        return self.logits.argmax(1)

    def sample(self) -> Tensor:
        """Draw by the Gumbel-max trick."""
        noise = torch.empty_like(self.logits).exponential_().clamp_(min=1e-30).log()
        return (self.logits.detach() - noise).argmax(1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self._log_probs.gather(0, action.unsqueeze(0)).squeeze(0)

    def entropy(self) -> Tensor:
        return -(self._log_probs.exp() * self._log_probs).sum(0)


class MultiCategorical:
    """Independent categoricals, whose logits lie side by side. `counts` has the size of each."""

    def __init__(
        self, logits: Tensor, counts: Sequence[int], allowed: Tensor | None = None
    ) -> None:
        masked = Categorical(logits, allowed).logits
        self.parts = [Categorical(part) for part in masked.split(list(counts), 1)]

    @property
    def probs(self) -> Tensor:
        return torch.cat([part.probs for part in self.parts], 1)

    @property
    def mode(self) -> Tensor:
        return torch.stack([part.mode for part in self.parts], 1)

    def sample(self) -> Tensor:
        return torch.stack([part.sample() for part in self.parts], 1)

    def log_prob(self, action: Tensor) -> Tensor:
        pairs = zip(self.parts, action.unbind(1), strict=True)
        return torch.stack([part.log_prob(choice) for part, choice in pairs]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)


class Bernoulli:
    """Independent Bernoulli distributions, from [N, bits] logits."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    @property
    def probs(self) -> Tensor:
        return self.logits.sigmoid()

    @property
    def mode(self) -> Tensor:
        return self.logits > 0

    def sample(self) -> Tensor:
        return torch.rand_like(self.logits) < self.probs

    def log_prob(self, action: Tensor) -> Tensor:
        return (action * self.logits - softplus(self.logits)).sum(1)

    def entropy(self) -> Tensor:
        return (softplus(self.logits) - self.probs * self.logits).sum(1)


class Gaussian:
    """A Gaussian with a diagonal covariance. Both arguments are [N, size]."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std

    @property
    def mode(self) -> Tensor:
        return self.mean

    def rsample(self) -> Tensor:
        """Return a sample that gradients flow through."""
        return self.mean + self.log_std.exp() * torch.randn_like(self.mean)

    def sample(self) -> Tensor:
        return self.rsample().detach()

    def log_prob(self, action: Tensor) -> Tensor:
        z = (action - self.mean) * (-self.log_std).exp()
        return (-0.5 * z.square() - self.log_std - _LOG_SQRT_2PI).sum(1)

    def entropy(self) -> Tensor:
        return (self.log_std + _LOG_SQRT_2PI + 0.5).sum(1)


class SquashedGaussian:
    """The tanh of a Gaussian. Its entropy has no closed form, so use minus a sample's log_prob."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.gaussian = Gaussian(mean, log_std)

    @property
    def mode(self) -> Tensor:
        return self.gaussian.mean.tanh()

    def sample(self) -> Tensor:
        return self.gaussian.sample().tanh()

    def rsample_with_log_prob(self) -> tuple[Tensor, Tensor]:
        """Return a sample that gradients flow through, and its log-probability."""
        log_std = self.gaussian.log_std
        noise = torch.randn_like(log_std)
        raw = self.gaussian.mean + log_std.exp() * noise
        log_prob = -0.5 * noise.square() - log_std - _LOG_SQRT_2PI - _log_tanh_slope(raw)
        return raw.tanh(), log_prob.sum(1)

    def log_prob(self, action: Tensor) -> Tensor:
        raw = action.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        return self.gaussian.log_prob(raw) - _log_tanh_slope(raw).sum(1)


class Composite:
    """Independent distributions over the parts of a Dict or Tuple.

    An action is one row of floats, with each part's numbers in turn.
    """

    def __init__(self, space: Any, outputs: Tensor) -> None:
        self._layout = action_parts(space)
        self.parts = [
            for_space(x.space, torch.cat([outputs[:, x.outputs], outputs[:, x.log_stds]], 1), None)
            for x in self._layout
        ]

    @property
    def mode(self) -> Tensor:
        return _side_by_side([part.mode for part in self.parts])

    def sample(self) -> Tensor:
        return _side_by_side([part.sample() for part in self.parts])

    def log_prob(self, action: Tensor) -> Tensor:
        log_probs = []
        for part, layout in zip(self.parts, self._layout, strict=True):
            own = action[:, layout.sample]
            log_probs.append(part.log_prob(own.long() if layout.is_categorical else own))
        return torch.stack(log_probs).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)


def for_space(space: Any, outputs: Tensor, allowed: Tensor | None) -> Any:
    """Return the usual distribution over a space. For a Box, the outputs end with `log_std`."""
    if has_parts(space):
        return Composite(space, outputs)
    if isinstance(space, spaces.Discrete):
        return Categorical(outputs, allowed)
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategorical(outputs, space.nvec.ravel().tolist(), allowed)
    if isinstance(space, spaces.MultiBinary):
        return Bernoulli(outputs)
    return Gaussian(*outputs.chunk(2, 1))


def _side_by_side(samples: list[Tensor]) -> Tensor:
    return torch.cat([(x if x.ndim == 2 else x.unsqueeze(1)).float() for x in samples], 1)


def _log_tanh_slope(x: Tensor) -> Tensor:
    """Return log(1 - tanh(x)^2), in a form that does not overflow."""
    return 2 * (math.log(2) - x - softplus(-2 * x))
