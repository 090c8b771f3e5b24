"""Wires a network's encoders and heads together, on one thread."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from rollcast.accel.backend import Arrays
from rollcast.accel.cpu.dense import DenseStack
from rollcast.accel.network import Network


class Stage(Protocol):
    def infer(self, x: np.ndarray) -> np.ndarray: ...

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]: ...

    def backward(
        self, tape: Any, d_y: np.ndarray, d_parameters: np.ndarray, to_input: bool
    ) -> np.ndarray | None:
        """Overwrite `d_parameters`, and return the input's gradient if asked and able."""


class _Constants:
    """Appends learned numbers to every row."""

    def __init__(self, values: np.ndarray) -> None:
        self._values = values

    def infer(self, x: np.ndarray) -> np.ndarray:
        y = np.empty((len(x), x.shape[1] + len(self._values)), np.float32)
        y[:, : x.shape[1]], y[:, x.shape[1] :] = x, self._values
        return y

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        return self.infer(x), None

    def backward(
        self, tape: Any, d_y: np.ndarray, d_parameters: np.ndarray, to_input: bool
    ) -> np.ndarray:
        d_parameters[:] = d_y[:, -len(self._values) :].sum(axis=0)
        return d_y[:, : -len(self._values)]


class _Chain:
    """Stages in a row, each with its span of the parameters."""

    def __init__(self) -> None:
        self.stages: list[tuple[Stage, slice]] = []

    def infer(self, x: np.ndarray) -> np.ndarray:
        for stage, _ in self.stages:
            x = stage.infer(x)
        return x

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        tapes = []
        for stage, _ in self.stages:
            x, tape = stage.forward(x)
            tapes.append(tape)
        return x, tapes

    def backward(self, tapes: Any, d_y: Any, d_parameters: np.ndarray, to_input: bool) -> Any:
        for index in reversed(range(len(self.stages))):
            stage, span = self.stages[index]
            d_y = stage.backward(tapes[index], d_y, d_parameters[span], to_input or index > 0)
        return d_y


class CpuModel:
    def __init__(self, network: Network, parameters: np.ndarray) -> None:
        if parameters.shape != (network.size,):  # the kernels check no bounds
            raise ValueError(f"The network has {network.size} parameters, not {parameters.shape}")
        self._network = network
        self._encoders = [_Chain() for _ in network.encoders]
        self._heads = [_Chain() for _ in network.heads]
        for index, encoder in enumerate(network.encoders):
            stages = self._encoders[index].stages
            if encoder.convs:
                from rollcast.accel.cpu.conv import ConvStack  # dense networks never load torch

                prefix = f"encoder.{index}.conv."
                tensors = [tensor for tensor in network.tensors if tensor.name.startswith(prefix)]
                stages.append((ConvStack(encoder, tensors, parameters), network.span(prefix)))
            if encoder.layers:
                span = network.span(f"encoder.{index}.dense.")
                stages.append(
                    (DenseStack(encoder.flat_size, encoder.layers, parameters[span]), span)
                )
        for index, head in enumerate(network.heads):
            stages, span = self._heads[index].stages, network.span(f"head.{index}.dense.")
            stages.append((DenseStack(network.width, head.layers, parameters[span]), span))
            if head.constants:
                span = network.span(f"head.{index}.constants")
                stages.append((_Constants(parameters[span]), span))
        self._encoders_learn = any(chain.stages for chain in self._encoders)
        self._seams = np.cumsum([encoder.width for encoder in network.encoders])[:-1]

    def infer(self, inputs: Arrays) -> Arrays:
        joined = _join([chain.infer(x) for chain, x in zip(self._encoders, inputs, strict=True)])
        return [head.infer(joined) for head in self._heads]

    def forward(self, inputs: Arrays) -> tuple[Arrays, Any]:
        encoded = [chain.forward(x) for chain, x in zip(self._encoders, inputs, strict=True)]
        joined = _join([y for y, _ in encoded])
        headed = [head.forward(joined) for head in self._heads]
        return [y for y, _ in headed], ([tape for _, tape in encoded], [tape for _, tape in headed])

    def backward(
        self, tape: Any, d_outputs: Arrays, *, to_inputs: bool = False
    ) -> tuple[np.ndarray, Sequence[np.ndarray | None]]:
        encoder_tapes, head_tapes = tape
        d_parameters = np.empty(self._network.size, np.float32)
        go_on = to_inputs or self._encoders_learn
        d_joined = [
            head.backward(head_tape, d_y, d_parameters, go_on)
            for head, head_tape, d_y in zip(self._heads, head_tapes, d_outputs, strict=True)
        ]
        if not go_on:
            return d_parameters, ()
        d_encoded = np.split(sum(d_joined[1:], d_joined[0]), self._seams, axis=1)
        d_inputs = [
            chain.backward(chain_tape, d_y, d_parameters, to_inputs)
            for chain, chain_tape, d_y in zip(self._encoders, encoder_tapes, d_encoded, strict=True)
        ]
        return d_parameters, d_inputs if to_inputs else ()


def _join(parts: Arrays) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
