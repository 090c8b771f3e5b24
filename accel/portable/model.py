"""A network on a device. Only inputs, outputs and gradients cross the bus."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from rollcast.accel.backend import Arrays
from rollcast.accel.network import Dense, Network, with_constants
from rollcast.accel.portable.layers import DenseLayers, Matrix, convolve
from rollcast.accel.portable.runtime import Buffer, Runtime


def lacking(network: Network, learns: bool) -> str | None:
    """Return what the kernels would need in order to run a network, if anything."""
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
        self._run = runtime
        self._network = network
        self._parameters = parameters
        self._weights, self._base = runtime.mirror(parameters)
        self._encoders = [
            self._dense(f"encoder.{n}", e.layers) for n, e in enumerate(network.encoders)
        ]
        self._heads = [self._dense(f"head.{n}", h.layers) for n, h in enumerate(network.heads)]
        self._columns = list(accumulate((e.width for e in network.encoders), initial=0))
        self._convs = [
            network.span(f"encoder.{n}.conv.").start for n in range(len(network.encoders))
        ]
        self._constants = [network.span(f"head.{n}.constants") for n in range(len(network.heads))]

    def infer(self, inputs: Arrays) -> Arrays:
        return self.forward(inputs)[0]

    def forward(self, inputs: Arrays) -> tuple[Arrays, Any]:
        run = self._run
        network = self._network
        rows = len(inputs[0])
        encoded = [
            layers.forward(self._enter(n, inputs[n])) for n, layers in enumerate(self._encoders)
        ]
        shared = self._join([tape[-1] for tape in encoded])
        headed = []
        for head, layers in zip(network.heads, self._heads, strict=True):
            x = shared
            if head.scores:
                own = inputs[len(encoded)]
                x = Matrix(run.send(own), own.size // head.scores, head.scores)
            headed.append(layers.forward(x))
        outputs = []
        for (*_, y), constants in zip(headed, self._constants, strict=True):
            outputs.append(run.fetch(y.buffer, (rows, y.rows * y.width // rows)))
            if len(values := self._parameters[constants]):
                run.pull(values)
                outputs[-1] = with_constants(outputs[-1], values)
        return outputs, (encoded, headed)

    def backward(
        self, tape: Any, d_outputs: Arrays, *, to_inputs: bool = False
    ) -> tuple[np.ndarray, Sequence[np.ndarray | None]]:
        run = self._run
        network = self._network
        encoded, headed = tape
        gradient = run.empty(network.size)
        rows = len(d_outputs[0])
        width = network.width
        go_on = to_inputs or any(encoder.layers for encoder in network.encoders)
        d_shared = run.send(np.zeros(rows * width)) if go_on else None
        for head, layers, taped, d_y in zip(
            network.heads, self._heads, headed, d_outputs, strict=True
        ):
            d_layers = run.send(d_y[:, : d_y.shape[1] - head.constants])
            d_x = layers.backward(taped, d_layers, gradient, go_on and not head.scores)
            if go_on and not head.scores:
                run.for_each(
                    "combine", rows * width, width, d_shared, 0, width, 1.0, d_x, 0, width, 1.0
                )
        d_inputs = []
        for layers, taped, column in zip(
            self._encoders if go_on else (), encoded, self._columns, strict=False
        ):
            d_y = run.empty(rows * taped[-1].width)
            own = taped[-1].width
            run.for_each("combine", rows * own, own, d_y, 0, own, 0.0, d_shared, column, width, 1.0)
            d_x = layers.backward(taped, d_y, gradient, to_inputs)
            if to_inputs:
                d_inputs.append(run.fetch(d_x, (rows, taped[0].width)))
        d_parameters = run.fetch(gradient, (network.size,))
        for head, constants, d_y in zip(network.heads, self._constants, d_outputs, strict=True):
            d_parameters[constants] = d_y[:, d_y.shape[1] - head.constants :].sum(axis=0)
        return d_parameters, d_inputs

    def _dense(self, part: str, layers: Sequence[Dense]) -> DenseLayers:
        start = self._network.span(f"{part}.dense.").start or 0
        return DenseLayers(self._run, layers, self._weights, self._base, start)

    def _enter(self, index: int, x: np.ndarray) -> Matrix:
        if (encoder := self._network.encoders[index]).convs:
            return convolve(self._run, encoder, self._weights, self._base + self._convs[index], x)
        return Matrix(self._run.send(x), *x.shape)

    def _join(self, parts: list[Matrix]) -> Matrix:
        if len(parts) == 1:
            return parts[0]
        rows = parts[0].rows
        width = self._network.width
        joined: Buffer = self._run.empty(rows * width)
        for (x, _, own), column in zip(parts, self._columns, strict=False):
            self._run.for_each(
                "combine", rows * own, own, joined, column, width, 0.0, x, 0, own, 1.0
            )
        return Matrix(joined, rows, width)
