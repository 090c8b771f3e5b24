"""Wires a network's encoders, core and heads together, on one thread."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np

from rollcast.accel.backend import Arrays
from rollcast.accel.cpu.dense import DenseStack
from rollcast.accel.network import Network, with_constants


class Stage(Protocol):
    """One part of an encoder or a head, with its own slice of the parameters."""

    def infer(self, x: np.ndarray) -> np.ndarray: ...

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]: ...

    def backward(
        self, tape: Any, d_y: np.ndarray, d_parameters: np.ndarray, to_input: bool
    ) -> np.ndarray | None:
        """Overwrite `d_parameters`. Return the input's gradient if `to_input` and there is one."""


class _Constants:
    """Appends a head's learned constants to its output."""

    def __init__(self, values: np.ndarray) -> None:
        self._values = values

    def infer(self, x: np.ndarray) -> np.ndarray:
        return with_constants(x, self._values)

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        return self.infer(x), None

    def backward(
        self, tape: Any, d_y: np.ndarray, d_parameters: np.ndarray, to_input: bool
    ) -> np.ndarray:
        d_parameters[:] = d_y[:, -len(self._values) :].sum(axis=0)
        return d_y[:, : -len(self._values)]


class _ActionScorer:
    """Applies one stack of dense layers to each action's features."""

    def __init__(self, stack: DenseStack, shared_width: int) -> None:
        self._stack = stack
        self._shared_width = shared_width

    def infer(self, x: np.ndarray) -> np.ndarray:
        return self.forward(x)[0]

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        y, tape = self._stack.forward(x.reshape(-1, x.shape[2]))
        return y.reshape(x.shape[:2]), tape

    def backward(
        self, tape: Any, d_y: np.ndarray, d_parameters: np.ndarray, to_input: bool
    ) -> np.ndarray | None:
        """Return zeros as the gradient of the encoders' output, which this head does not read."""
        self._stack.backward(tape, d_y.reshape(-1, 1), d_parameters, False)
        return np.zeros((len(d_y), self._shared_width), np.float32) if to_input else None


class _Chain:
    """A sequence of stages, each with its span of the parameters."""

    def __init__(self) -> None:
        self.stages: list[tuple[Stage, slice]] = []

    def add(self, stage: Stage, span: slice) -> None:
        self.stages.append((stage, span))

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
    """The CPU's `Model`."""

    def __init__(self, network: Network, parameters: np.ndarray) -> None:
        network.check(parameters)
        self._network = network
        self._encoders = [
            _build_encoder(network, i, parameters) for i in range(len(network.encoders))
        ]
        self._heads = [_build_head(network, i, parameters) for i in range(len(network.heads))]
        own_inputs = [
            len(network.encoders) if head.action_features else None for head in network.heads
        ]
        self._heads_and_inputs = list(zip(self._heads, own_inputs, strict=True))
        self._core = None
        if network.core:
            from rollcast.accel.cpu.recurrent import RecurrentCore

            self._core = RecurrentCore(network.core, network.tensors_in("core."), parameters)
        self._has_shared_parameters = bool(self._core) or any(
            chain.stages for chain in self._encoders
        )
        self._spans = list(pairwise(accumulate((e.width for e in network.encoders), initial=0)))

    def infer(self, inputs: Arrays) -> Arrays:
        x = _concatenate([chain.infer(x) for chain, x in zip(self._encoders, inputs, strict=False)])
        states_output: list[np.ndarray] = []
        if self._core:
            x, *states_output = self._core.infer(x, *inputs[-2:])
        return [
            head.infer(x if own_input is None else inputs[own_input])
            for head, own_input in self._heads_and_inputs
        ] + states_output

    def forward(self, inputs: Arrays) -> tuple[Arrays, Any]:
        encoded = [chain.forward(x) for chain, x in zip(self._encoders, inputs, strict=False)]
        x = _concatenate([y for y, _ in encoded])
        core_tape = None
        states_output = []
        if self._core:
            x, states, core_tape = self._core.forward(x, *inputs[-2:])
            states_output = [states]
        head_results = [
            head.forward(x if own_input is None else inputs[own_input])
            for head, own_input in self._heads_and_inputs
        ]
        tapes = [tape for _, tape in encoded], core_tape, [tape for _, tape in head_results]
        return [y for y, _ in head_results] + states_output, tapes

    def backward(
        self, tape: Any, d_outputs: Arrays, *, to_inputs: bool = False
    ) -> tuple[np.ndarray, Sequence[np.ndarray | None]]:
        encoder_tapes, core_tape, head_tapes = tape
        d_parameters = np.empty(self._network.size, np.float32)
        needs_d_shared = to_inputs or self._has_shared_parameters
        d_parts = [
            head.backward(head_tape, d_y, d_parameters, needs_d_shared)
            for head, head_tape, d_y in zip(self._heads, head_tapes, d_outputs, strict=True)
        ]
        if not needs_d_shared:
            return d_parameters, ()
        d_x = sum(d_parts[1:], d_parts[0])
        if self._core:
            d_x = self._core.backward(core_tape, d_x, d_parameters[self._network.span("core.")])
        d_inputs = [
            chain.backward(chain_tape, d_x[:, slice(*span)], d_parameters, to_inputs)
            for chain, chain_tape, span in zip(
                self._encoders, encoder_tapes, self._spans, strict=True
            )
        ]
        return d_parameters, d_inputs if to_inputs else ()


def _build_encoder(network: Network, index: int, parameters: np.ndarray) -> _Chain:
    """Chain an encoder's stages. Imports are local, so that only what is needed gets loaded."""
    encoder = network.encoders[index]
    chain = _Chain()
    if encoder.convs:
        from rollcast.accel.cpu.conv import ConvStack

        prefix = f"encoder.{index}.conv."
        chain.add(ConvStack(encoder, network.tensors_in(prefix), parameters), network.span(prefix))
    if encoder.layers:
        span = network.span(f"encoder.{index}.dense.")
        chain.add(DenseStack(encoder.flat_size, encoder.layers, parameters[span]), span)
    return chain


def _build_head(network: Network, index: int, parameters: np.ndarray) -> _Chain:
    head = network.heads[index]
    chain = _Chain()
    span = network.span(f"head.{index}.dense.")
    stack = DenseStack(head.action_features or network.width, head.layers, parameters[span])
    chain.add(_ActionScorer(stack, network.width) if head.action_features else stack, span)
    if head.constants:
        span = network.span(f"head.{index}.constants")
        chain.add(_Constants(parameters[span]), span)
    return chain


def _concatenate(parts: Arrays) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
