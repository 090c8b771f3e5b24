"""A `Network` as ordinary torch modules, whose parameters come in the flat buffer's order."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from rollcast.accel.network import Dense, Encoder, Head, Network
from rollcast.accel.pytorch.recurrent import unroll

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


class Linear(nn.Linear):
    weight_axes = (1, 0)
    """The order of the weight's axes in the flat buffer."""


class Conv2d(nn.Conv2d):
    weight_axes = (0, 2, 3, 1)


class FlattenChannelsLast(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


class Layers(nn.Sequential):
    """Dense layers, after any convolutions. A learner on a CPU may hand them to fused kernels."""

    network: Network | None = None
    """These layers alone, as they were built."""
    built_with: tuple[nn.Module, ...] = ()
    kernels: Callable[[Tensor], Tensor | None] | None = None
    """Computes the same output faster, or returns None if it cannot."""

    def forward(self, input: Tensor) -> Tensor:
        output = self.kernels(input) if self.kernels else None
        return super().forward(input) if output is None else output


def make_layers(source: Encoder, dense: Sequence[Dense]) -> Layers:
    """Return the convolutions of `source`, if it has any, and then `dense`."""
    parts: list[nn.Module] = []
    channels = source.shape[0]
    for conv in source.convs:
        parts += [Conv2d(channels, conv.channels, conv.kernel, conv.stride), nn.ReLU()]
        channels = conv.channels
    if source.convs:
        parts.append(FlattenChannelsLast())
    width = source.flat_size
    for layer in dense:
        parts.append(Linear(width, layer.units, layer.bias))
        if layer.activation in _ACTIVATIONS:
            parts.append(_ACTIVATIONS[layer.activation]())
        width = layer.units
    layers = Layers(*parts)
    layers.built_with = tuple(parts)
    if dense:
        alone = Encoder(source.shape, source.convs, scale=source.scale)
        layers.network = Network((alone,), (Head(tuple(dense)),))
    return layers


class Trunk(nn.Module):
    """The encoders, and then any recurrent core."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(map(_make_encoder, network.encoders))
        self.core_spec = network.core
        if core := network.core:
            cell = nn.GRUCell if core.kind == "gru" else nn.LSTMCell
            self.core = cell(network.encoded_width, core.units)

    def forward(
        self, inputs: Sequence[Tensor], state: Tensor | None = None, first: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the heads' input, and a core's state after each row. Images must be scaled."""
        parts = [encoder(x) for encoder, x in zip(self.encoders, inputs, strict=True)]
        x = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        if not self.core_spec:
            return x, None
        assert state is not None and first is not None
        states = unroll(self.core_spec, list(self.core.parameters()), x, state, first)
        return states[:, : self.core_spec.units], states


class HeadLayers(nn.Module):
    def __init__(self, head: Head, width: int) -> None:
        super().__init__()
        self.scores_actions = bool(head.action_features)
        self.layers = make_layers(Encoder((head.action_features or width,)), head.layers)
        # In a list, since a module's own parameters would come before those of its layers.
        self.constants = nn.ParameterList([torch.zeros(head.constants)] if head.constants else [])

    def forward(self, x: Tensor, action_features: Tensor | None = None) -> Tensor:
        if self.scores_actions:
            assert action_features is not None
            return self.layers(action_features.flatten(0, 1)).view(action_features.shape[:2])
        y = self.layers(x)
        for constants in self.constants:
            y = torch.cat([y, constants.expand(y.shape[0], -1)], 1)
        return y


class TorchNetwork(nn.Module):
    """A whole network, with the inputs and outputs of a `Model`."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.trunk = Trunk(network)
        self.heads = nn.ModuleList(HeadLayers(head, network.width) for head in network.heads)

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        encoders = self.network.encoders
        scaled = [
            x.to(torch.float32, memory_format=torch.channels_last) * e.scale if e.is_image else x
            for e, x in zip(encoders, inputs, strict=False)
        ]
        x, states = self.trunk(scaled, *(inputs[-2:] if self.network.core else ()))
        outputs = [head(x, *inputs[len(encoders) :][:1]) for head in self.heads]
        return outputs if states is None else [*outputs, states]


def _make_encoder(encoder: Encoder) -> nn.Module:
    if encoder.module:
        # The seed is fixed, so that parameters that are not trained are the same in every process.
        return encoder.module.build(0)
    return make_layers(encoder, encoder.layers)
