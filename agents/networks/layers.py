"""The layers of the built-in networks. Their parameters come in the order of the flat buffer."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rollcast.accel.pytorch import flat
from rollcast.accel.pytorch.device import TorchDevice
from rollcast.agents.common.observation import ObservationContext, context_of, with_context
from rollcast.agents.common.settings import NeuralConfig
from rollcast.agents.networks.attention import Linear, SetEncoder
from rollcast.agents.networks.features import Features
from rollcast.agents.networks.images import Image
from rollcast.agents.networks.residual import RESIDUAL_WIDTH, residual_network

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
}
# Each convolution's channels, kernel and stride, and then the width of the dense layer.
_NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1)), 512
_SMALL = ((16, 3, 1),), 128
"""The CNN for small images, from MinAtar's paper (Young and Tian, 2019)."""

_initial_rng: ContextVar[np.random.Generator | None] = ContextVar("initial_rng", default=None)
M = TypeVar("M", bound=nn.Module)


@contextmanager
def initializing_from(rng: np.random.Generator) -> Iterator[None]:
    """Give the built-in layers that are made in this block orthogonal weights and zero biases.

    Elsewhere that work is skipped, since trained weights are about to be loaded.
    """
    token = _initial_rng.set(rng)
    try:
        yield
    finally:
        _initial_rng.reset(token)


class Conv2d(nn.Conv2d):
    weight_axes = (0, 2, 3, 1)


class FlattenChannelsLast(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


class Head(nn.Module):
    """Dense layers, and then any learned outputs that ignore the input, such as a log deviation."""

    scores_actions = False
    """Whether the head scores each action from [N, actions, features], in place of the encoding."""
    points = False
    """Whether an action's features are its element's encoding, beside the whole observation's."""

    def __init__(
        self, config: NeuralConfig, width: int, hidden: Sequence[int], outputs: int, gain: float
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for units in hidden:
            self.layers.append(_initialized(Linear(width, units, config.bias)))
            self.layers.extend([nn.LayerNorm(units)] if config.layer_norm else [])
            self.layers.append(ACTIVATIONS[config.activation]())
            width = units
        self.layers.append(_initialized(Linear(width, outputs, config.bias), gain))
        # In a list, since a module's own parameters would come before those of its layers.
        self.constants = nn.ParameterList()

    def forward(self, x: Tensor, action_features: Tensor | None = None) -> Tensor:
        if self.points:
            elements = context_of(x).action_features  # type: ignore[union-attr]
            assert elements is not None
            action_features = torch.cat([elements, x[:, None].expand(-1, elements.shape[1], -1)], 2)
        if self.scores_actions:
            assert action_features is not None
            return self.layers(action_features.flatten(0, 1)).view(action_features.shape[:2])
        y = self.layers(x)
        for constants in self.constants:
            y = torch.cat([y, constants.expand(y.shape[0], -1)], 1)
        return y


class Trunk(nn.Module):
    """An encoder for the vector, for each image and for each set, and then any recurrent core."""

    def __init__(self, features: Features, others: int) -> None:
        super().__init__()
        parts = [_image_encoder(x, features) for x in features.images.values()]
        if features.own_network:
            parts.insert(0, (_rebuilt(features.own_network[0]), features.own_network[1]))
        elif features.vector_size:
            parts.insert(0, (nn.Sequential(), features.vector_size))
        self.encoders = nn.ModuleList(encoder for encoder, _ in parts)
        self.width = others + sum(width for _, width in parts)
        self._features = features
        self.sets = nn.ModuleList()
        for one, size in features.set_inputs.items():
            size += features.vector_size + (one == features.pointed)
            encoder = SetEncoder(size, features.config.set_width, features.config.set_layers)
            self.sets.append(encoder)
            self.width += encoder.width

    def add_core(self, core: nn.Module) -> None:
        self.core = _initialized(core, 1.0)

    def forward(self, inputs: Sequence[Any], others: Sequence[Tensor]) -> Tensor:
        """Return the encoding before the core, with any elements to point at in its context."""
        parts = [encoder(x) for encoder, x in zip(self.encoders, inputs, strict=False)]
        pointed = None
        sets = zip(self._features.set_inputs, self.sets, inputs[len(parts) :], strict=True)
        for one, encoder, given in sets:
            summary, elements = encoder(*given)
            parts.append(summary)
            if one == self._features.pointed:
                pointed = nn.functional.pad(elements, (0, 0, 0, self._features.actions - one.size))
        x = parts[0] if len(parts) + len(others) == 1 else torch.cat([*parts, *others], 1)
        return (
            x if pointed is None else with_context(x, ObservationContext(action_features=pointed))
        )


def _image_encoder(image: Image, features: Features) -> tuple[nn.Module, int]:
    channels, *sides = image.shape
    channels *= features.description.stack
    if not image.is_small and features.config.cnn == "impala":
        return _rebuilt(partial(_seeded_residual, (channels, *sides))), RESIDUAL_WIDTH
    convs, width = _SMALL if image.is_small else _NATURE
    layers: list[nn.Module] = []
    for outputs, kernel, stride in convs:
        layers += [_initialized(Conv2d(channels, outputs, kernel, stride)), nn.ReLU()]
        channels = outputs
        sides = [(side - kernel) // stride + 1 for side in sides]
    dense = _initialized(Linear(channels * math.prod(sides), width))
    return nn.Sequential(*layers, FlattenChannelsLast(), dense, nn.ReLU()), width


def _seeded_residual(shape: tuple[int, ...], seed: int) -> nn.Module:
    with TorchDevice().seeded(seed):
        return residual_network(shape)


def _rebuilt(build: Callable[[int], nn.Module]) -> nn.Module:
    """Build a module from the seed 0, so that what is not trained is the same in every process."""
    with torch._C.DisableTorchFunction():  # its frozen layers are not sent, and may be of any size
        module = build(0)
    if rng := _initial_rng.get():
        seeded = build(int(rng.integers(2**63)))
        flat.load(flat.trainable([module]), flat.pack(flat.trainable([seeded])))
    return module


def _initialized(layer: M, gain: float = math.sqrt(2)) -> M:
    if rng := _initial_rng.get():
        for parameter, axes in flat.trainable([layer]):
            stored = parameter.detach().permute(axes).zero_()
            if stored.ndim > 1:
                matrix = gain * _orthogonal(len(stored), stored[0].numel(), rng)
                stored.copy_(torch.from_numpy(matrix).reshape(stored.shape))
    return layer


def _orthogonal(rows: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns)), np.float32))
    q *= np.sign(np.diag(r))  # without this, QR is not uniform over orthogonal matrices
    return q if rows >= columns else q.T
