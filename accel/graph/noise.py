"""Replaces torch's random numbers with a hash of a key, which is arithmetic and can be recorded."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_MULTIPLIERS = 0x7FEB352D, 0x846CA68B - 2**32
"""Multipliers that, with shifts of 16, 15 and 16, mix 32 bits with little bias (Wellons, 2018)."""
_BITS = 23


class QuickMode(TorchDispatchMode):
    """A dispatch mode that does not import torch's own compiler, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class KeyedNoise(QuickMode):
    """Makes a block's random numbers depend only on an int64 key and on how many came before."""

    def __init__(self, key: Tensor, periods: Sequence[int] = ()) -> None:
        """Start the stream. Draw n repeats itself after `periods[n]` numbers, if that is given."""
        super().__init__()
        self._key = key
        self._periods = iter(periods)
        self.sizes: list[int] = []
        """How many different numbers each draw had."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        draw = _DRAWS.get(name)
        if not draw or kwargs.get("generator") or kwargs.get("out") is not None:
            return func(*args, **kwargs)
        result = args[0]
        if not name.endswith("_"):
            with _disable_current_modes():  # it gives the shape and type, and checks the arguments
                result = func(*args, **kwargs)
            result = torch.empty_like(result)
        return result.copy_(draw(lambda shape=result.shape: self._uniform(shape), *args))

    def _uniform(self, shape: Sequence[int]) -> Tensor:
        """Return floats strictly between 0 and 1."""
        key = self._key.reshape(())
        size = math.prod(shape)
        first = sum(self.sizes)
        period = next(self._periods, size)
        self.sizes.append(period)
        numbers = torch.arange(first, first + size, dtype=torch.int32, device=key.device)
        if period != size:
            numbers = first + (numbers - first) % period
        # With only the high half here, neighbouring keys would give one stream, shifted.
        salt = _mixed(key.int()) ^ (key >> 32).int()
        bits = _mixed(_mixed(numbers.view(shape) + key.int()) ^ salt)
        return ((bits & (2**_BITS - 1)).float() + 0.5) * 2.0**-_BITS


def _mixed(x: Tensor) -> Tensor:
    for shift, multiplier in zip((16, 15), _MULTIPLIERS, strict=True):
        x = (x ^ (x >> shift & 2 ** (32 - shift) - 1)) * multiplier
    return x ^ (x >> 16 & 0xFFFF)


def _normal(uniform: Callable[[], Tensor], mean: Any = 0, std: Any = 1, *_: Any) -> Tensor:
    """Draw by the Box-Muller transform."""
    return mean + std * ((-2 * uniform().log()).sqrt() * (2 * math.pi * uniform()).cos())


def _integers(uniform: Callable[[], Tensor], *bounds: int) -> Tensor:
    low, high = (0, *bounds)[-2:]
    fraction = uniform().double() + (uniform().double() - 0.5) * 2.0**-_BITS
    return low + (fraction * (high - low)).long()


def _multinomial(uniform: Any, weights: Tensor, count: int, replaces: bool = False) -> Tensor:
    """Draw weighted choices, as the first arrivals in a race of exponential times."""
    if not replaces and count > 1:
        return (weights / -uniform(weights.shape).log()).topk(count).indices
    races = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    return (races / -uniform(races.shape).log()).argmax(-1)


_DRAWS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda uniform, _: uniform()),
    **dict.fromkeys(("randn", "randn_like"), lambda uniform, _: _normal(uniform)),
    "uniform_": lambda uniform, _, low=0, high=1: low + (high - low) * uniform(),
    "normal": _normal,
    "normal_": lambda uniform, _, *moments: _normal(uniform, *moments),
    "bernoulli": lambda uniform, *chance: uniform() < chance[-1],
    "bernoulli_": lambda uniform, _, chance=0.5: uniform() < chance,
    "exponential_": lambda uniform, _, rate=1: uniform().log() * (-1 / rate),
    "randint": lambda uniform, *sizes: _integers(uniform, *sizes[:-1]),
    "randint_like": lambda uniform, _, *bounds: _integers(uniform, *bounds),
    "randperm": lambda uniform, _: uniform().argsort(stable=True),
    "multinomial": _multinomial,
}
