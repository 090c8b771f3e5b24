"""Runs any `Network` in torch, for the CUDA backend and for ONNX export."""

from collections.abc import Sequence
from typing import Any

import torch

from rollcast.accel.network import Dense, Network
from rollcast.accel.torch_recurrent import unroll

Tensors = Sequence[torch.Tensor]
_ACTIVATIONS: dict[str, Any] = {"linear": lambda x: x, "tanh": torch.tanh, "relu": torch.relu}


class TorchNetwork:
    """A network as a differentiable function of its flat parameters and its inputs."""

    def __init__(self, network: Network, device: torch.device) -> None:
        self.network = network
        self._modules = [e.module and e.module.build(0).to(device) for e in network.encoders]

    def __call__(self, flat: torch.Tensor, inputs: Tensors) -> Tensors:
        network = self.network
        tensors = network.tensors
        pieces = flat.split([tensor.stop - tensor.start for tensor in tensors])
        named = {t.name: piece.view(t.shape) for t, piece in zip(tensors, pieces, strict=True)}
        x = torch.cat([self._encode(n, named, inputs[n]) for n in range(len(network.encoders))], 1)
        outputs = []
        states = []
        if network.core:
            weights = [named[tensor.name] for tensor in network.tensors_in("core.")]
            states.append(unroll(network.core, weights, x, *inputs[-2:]))
            x = states[0][:, : network.core.units]
        for number, head in enumerate(network.heads):
            head_input = inputs[len(network.encoders)] if head.action_features else x
            y = _dense(f"head.{number}", head.layers, named, head_input).flatten(1)
            if head.constants:
                y = torch.cat([y, named[f"head.{number}.constants"].expand(y.shape[0], -1)], 1)
            outputs.append(y)
        return outputs + states

    def _encode(self, number: int, named: dict[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        encoder = self.network.encoders[number]
        part = f"encoder.{number}"
        if module := self._modules[number]:
            learned = [name for name, weight in module.named_parameters() if weight.requires_grad]
            weights = {name: named[f"{part}.module.{n}"] for n, name in enumerate(learned)}
            x = torch.func.functional_call(module, weights, (x,))
        if encoder.convs:
            x = x.to(torch.float32, memory_format=torch.channels_last) * encoder.scale
            for index, conv in enumerate(encoder.convs):
                weight, bias = (named[f"{part}.conv.{index}.{end}"] for end in ("weight", "bias"))
                x = torch.conv2d(x, weight.permute(0, 3, 1, 2), bias, conv.stride).relu()
            x = x.permute(0, 2, 3, 1).flatten(1)
        return _dense(part, encoder.layers, named, x)


def _dense(
    part: str, layers: Sequence[Dense], named: dict[str, torch.Tensor], x: torch.Tensor
) -> torch.Tensor:
    for index, layer in enumerate(layers):
        weight = named[f"{part}.dense.{index}.weight"]
        bias = named.get(f"{part}.dense.{index}.bias")
        x = _ACTIVATIONS[layer.activation](torch.nn.functional.linear(x, weight.T, bias))
    return x
