"""A `Model` on the portable kernels. Only inputs, outputs and gradients are copied to the host."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from rollcast.accel.backend import Arrays
from rollcast.accel.network import Dense, Network, with_constants
from rollcast.accel.portable.layers import DenseLayers, Matrix, convolve
from rollcast.accel.portable.runtime import Buffer, Runtime


def unsupported_feature(network: Network, learns: bool) -> str | None:
    """Name the part of a network that the portable kernels cannot run, or return None."""
    if network.core:
        return "a recurrent core"
    if any(encoder.module for encoder in network.encoders):
        return "a torch module"
    if learns and any(encoder.convs for encoder in network.encoders):
        return "the gradients of convolutions"
    return None


class PortableModel:
    def __init__(self, runtime: Runtime, network: Network, parameters: np.ndarray) -> None:
        network.check(parameters)
        self._runtime = runtime
        self._network = network
        self._parameters = parameters
        self._weights, self._base = runtime.mirror(parameters)
        self._encoders = [
            self._dense(f"encoder.{n}", e.layers) for n, e in enumerate(network.encoders)
        ]
        self._heads = [self._dense(f"head.{n}", h.layers) for n, h in enumerate(network.heads)]
        self._first_columns = list(accumulate((e.width for e in network.encoders), initial=0))
        self._conv_offsets = [
            network.span(f"encoder.{n}.conv.").start for n in range(len(network.encoders))
        ]
        self._constants = [network.span(f"head.{n}.constants") for n in range(len(network.heads))]

    def infer(self, inputs: Arrays) -> Arrays:
        return self.forward(inputs)[0]

    def forward(self, inputs: Arrays) -> tuple[Arrays, Any]:
        runtime = self._runtime
        network = self._network
        rows = len(inputs[0])
        encoder_tapes = [
            layers.forward(self._encoder_input(n, inputs[n]))
            for n, layers in enumerate(self._encoders)
        ]
        shared = self._concatenate([tape[-1] for tape in encoder_tapes])
        head_tapes = []
        for head, layers in zip(network.heads, self._heads, strict=True):
            x = shared
            if head.action_features:
                features = inputs[len(encoder_tapes)]
                actions = features.size // head.action_features
                x = Matrix(runtime.send(features), actions, head.action_features)
            head_tapes.append(layers.forward(x))
        outputs = []
        for (*_, y), constants in zip(head_tapes, self._constants, strict=True):
            outputs.append(runtime.fetch(y.buffer, (rows, y.rows * y.width // rows)))
            values = self._parameters[constants]
            if len(values):
                runtime.pull(values)
                outputs[-1] = with_constants(outputs[-1], values)
        return outputs, (encoder_tapes, head_tapes)

    def backward(
        self, tape: Any, d_outputs: Arrays, *, to_inputs: bool = False
    ) -> tuple[np.ndarray, Sequence[np.ndarray | None]]:
        runtime = self._runtime
        network = self._network
        encoder_tapes, head_tapes = tape
        gradient = runtime.empty(network.size)
        rows = len(d_outputs[0])
        width = network.width
        needs_d_shared = to_inputs or any(encoder.layers for encoder in network.encoders)
        d_shared = runtime.send(np.zeros(rows * width)) if needs_d_shared else None
        for head, layers, layer_tape, d_y in zip(
            network.heads, self._heads, head_tapes, d_outputs, strict=True
        ):
            d_layers = runtime.send(d_y[:, : d_y.shape[1] - head.constants])
            d_x = layers.backward(
                layer_tape, d_layers, gradient, needs_d_shared and not head.action_features
            )
            if needs_d_shared and not head.action_features:
                runtime.for_each(
                    "combine", rows * width, width, d_shared, 0, width, 1.0, d_x, 0, width, 1.0
                )
        d_inputs = []
        for layers, layer_tape, first_column in zip(
            self._encoders if needs_d_shared else (),
            encoder_tapes,
            self._first_columns,
            strict=False,
        ):
            columns = layer_tape[-1].width
            d_y = runtime.empty(rows * columns)
            runtime.for_each(
                "combine",
                rows * columns,
                columns,
                d_y,
                0,
                columns,
                0.0,
                d_shared,
                first_column,
                width,
                1.0,
            )
            d_x = layers.backward(layer_tape, d_y, gradient, to_inputs)
            if to_inputs:
                d_inputs.append(runtime.fetch(d_x, (rows, layer_tape[0].width)))
        d_parameters = runtime.fetch(gradient, (network.size,))
        for head, constants, d_y in zip(network.heads, self._constants, d_outputs, strict=True):
            d_parameters[constants] = d_y[:, d_y.shape[1] - head.constants :].sum(axis=0)
        return d_parameters, d_inputs

    def _dense(self, part: str, layers: Sequence[Dense]) -> DenseLayers:
        start = self._network.span(f"{part}.dense.").start or 0
        return DenseLayers(self._runtime, layers, self._weights, self._base, start)

    def _encoder_input(self, index: int, x: np.ndarray) -> Matrix:
        encoder = self._network.encoders[index]
        if encoder.convs:
            return convolve(
                self._runtime, encoder, self._weights, self._base + self._conv_offsets[index], x
            )
        return Matrix(self._runtime.send(x), *x.shape)

    def _concatenate(self, parts: list[Matrix]) -> Matrix:
        if len(parts) == 1:
            return parts[0]
        rows = parts[0].rows
        width = self._network.width
        joined: Buffer = self._runtime.empty(rows * width)
        for (x, _, columns), first_column in zip(parts, self._first_columns, strict=False):
            self._runtime.for_each(
                "combine",
                rows * columns,
                columns,
                joined,
                first_column,
                width,
                0.0,
                x,
                0,
                columns,
                1.0,
            )
        return Matrix(joined, rows, width)
