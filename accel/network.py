"""Networks as plain data, and where each weight lies in the flat float32 buffer.

Each input goes through its encoder. The results are concatenated and go through the recurrent core,
if there is one. The heads read the result, except for a head that scores actions' features.

Tensors are stored in that order, each weight before its bias. A dense weight is [in, out], and a
convolution's is [out, height, width, in]. Images are flattened channels last.
A core's tensors are those of torch's GRUCell or LSTMCell.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

Activation = Literal["linear", "tanh", "relu"]


@dataclass(frozen=True)
class Dense:
    """A fully connected layer and its activation."""

    units: int
    activation: Activation = "linear"
    gain: float = math.sqrt(2)
    """The scale of the weight's orthogonal initialisation."""
    bias: bool = True


@dataclass(frozen=True)
class Conv:
    """An unpadded square convolution, then ReLU."""

    channels: int
    kernel: int
    stride: int


@dataclass(frozen=True)
class Module:
    """A `torch.nn.Module` that no kernel runs, from an encoder's input to [N, width]."""

    build: Callable[[int], Any]
    """Builds the module, with its parameters initialised from the given seed."""
    shapes: tuple[tuple[int, ...], ...]
    """The shapes of its trainable parameters."""
    width: int


@dataclass(frozen=True)
class Core:
    """A recurrent layer between the encoders and the heads."""

    kind: Literal["gru", "lstm"]
    units: int

    @property
    def state_size(self) -> int:
        return self.units * (2 if self.kind == "lstm" else 1)


@dataclass(frozen=True)
class Encoder:
    """The layers for one input: convolutions or a module, if any, and then dense layers."""

    shape: tuple[int, ...]
    """(features,) or, for an image, (channels, height, width)."""
    convs: tuple[Conv, ...] = ()
    layers: tuple[Dense, ...] = ()
    scale: float = 1.0
    """The factor that an image's pixels are multiplied by first."""
    module: Module | None = None
    """A module that takes the place of the convolutions."""

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    @property
    def flat_size(self) -> int:
        """The width of the input to the dense layers."""
        if self.module:
            return self.module.width
        shape = self.shape
        for conv in self.convs:
            shape = (conv.channels, *((n - conv.kernel) // conv.stride + 1 for n in shape[1:]))
        return math.prod(shape)

    @property
    def width(self) -> int:
        return self.layers[-1].units if self.layers else self.flat_size


@dataclass(frozen=True)
class Head:
    """The dense layers that give one of a network's outputs."""

    layers: tuple[Dense, ...]
    constants: int = 0
    """Learned outputs that ignore the input, such as a log standard deviation. They come last."""
    action_features: int = 0
    """If not 0, the head scores actions, and this is the number of features of each action.

    Such a head reads its own [N, actions, features] input, and gives one number for each action.
    """
    initial_constant: float = field(default=0.0, compare=False)


class Tensor(NamedTuple):
    """The name, shape and position of one weight or bias in the flat buffer."""

    name: str
    shape: tuple[int, ...]
    start: int
    gain: float
    """The scale of its orthogonal initialisation, or 0 if it starts as zeros."""

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


@dataclass(frozen=True)
class Network:
    """An architecture, without its parameters."""

    encoders: tuple[Encoder, ...]
    heads: tuple[Head, ...]
    core: Core | None = None

    @property
    def encoded_width(self) -> int:
        return sum(encoder.width for encoder in self.encoders)

    @property
    def width(self) -> int:
        """The width of the heads' input."""
        return self.core.units if self.core else self.encoded_width

    @cached_property
    def tensors(self) -> list[Tensor]:
        """Every weight and bias, in the order of the flat buffer."""
        tensors: list[Tensor] = []

        def add(name: str, shape: tuple[int, ...], gain: float = 0.0) -> None:
            tensors.append(Tensor(name, shape, tensors[-1].stop if tensors else 0, gain))

        def add_dense(part: str, width: int, layers: tuple[Dense, ...]) -> None:
            for index, layer in enumerate(layers):
                add(f"{part}.dense.{index}.weight", (width, layer.units), layer.gain)
                if layer.bias:
                    add(f"{part}.dense.{index}.bias", (layer.units,))
                width = layer.units

        for number, encoder in enumerate(self.encoders):
            channels = encoder.shape[0]
            for index, conv in enumerate(encoder.convs):
                shape = (conv.channels, conv.kernel, conv.kernel, channels)
                add(f"encoder.{number}.conv.{index}.weight", shape, math.sqrt(2))
                add(f"encoder.{number}.conv.{index}.bias", (conv.channels,))
                channels = conv.channels
            for index, module_shape in enumerate(encoder.module.shapes if encoder.module else ()):
                add(f"encoder.{number}.module.{index}", module_shape)
            add_dense(f"encoder.{number}", encoder.flat_size, encoder.layers)
        if self.core:
            gates = self.core.units * (4 if self.core.kind == "lstm" else 3)
            add("core.input.weight", (gates, self.encoded_width), 1.0)
            add("core.state.weight", (gates, self.core.units), 1.0)
            add("core.input.bias", (gates,))
            add("core.state.bias", (gates,))
        for number, head in enumerate(self.heads):
            add_dense(f"head.{number}", head.action_features or self.width, head.layers)
            if head.constants:
                add(f"head.{number}.constants", (head.constants,))
        return tensors

    @property
    def size(self) -> int:
        return self.tensors[-1].stop if self.tensors else 0

    @property
    def is_plain(self) -> bool:
        """Whether it is only dense heads on vectors."""
        has_encoder = any(x.convs or x.layers or x.module for x in self.encoders)
        return not (has_encoder or self.core or any(x.action_features for x in self.heads))

    def check(self, parameters: np.ndarray) -> None:
        if parameters.shape != (self.size,):  # no kernel checks its bounds
            raise ValueError(f"The network has {self.size} parameters, not {parameters.shape}")

    def tensors_in(self, prefix: str) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.name.startswith(prefix)]

    def span(self, prefix: str) -> slice:
        """Return the slice of the flat buffer that holds the tensors whose names start so."""
        inside = self.tensors_in(prefix)
        return slice(inside[0].start, inside[-1].stop) if inside else slice(0)

    def first_head(self) -> "Network":
        """Return the network without its other heads. Its parameters are a prefix of this one's."""
        return replace(self, heads=self.heads[:1])


def initial_parameters(network: Network, rng: np.random.Generator) -> np.ndarray:
    """Return a new flat buffer, with orthogonal weights and zero biases."""
    parameters = np.zeros(network.size, np.float32)
    for tensor in network.tensors:
        if tensor.gain:
            matrix = _orthogonal(tensor.shape[0], math.prod(tensor.shape[1:]), rng)
            parameters[tensor.start : tensor.stop] = tensor.gain * matrix.ravel()
    for number, encoder in enumerate(network.encoders):
        if encoder.module:
            module_parameters = learned_parameters(encoder.module.build(int(rng.integers(2**63))))
            for tensor, initial in zip(
                network.tensors_in(f"encoder.{number}.module."), module_parameters, strict=True
            ):
                parameters[tensor.start : tensor.stop] = initial.detach().numpy().ravel()
    for number, head in enumerate(network.heads):
        parameters[network.span(f"head.{number}.constants")] = head.initial_constant
    return parameters


def learned_parameters(module: Any) -> list[Any]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _orthogonal(rows: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns)), np.float32))
    q *= np.sign(np.diag(r))  # without this, QR is not uniform over orthogonal matrices
    return q if rows >= columns else q.T


def with_constants(y: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Append a head's learned constants to every row of its output."""
    extended = np.empty((len(y), y.shape[1] + len(values)), np.float32)
    extended[:, : y.shape[1]] = y
    extended[:, y.shape[1] :] = values
    return extended
