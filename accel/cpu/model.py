"""Wires a network's encoders, core and heads together, on one thread."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np

from rollcast.accel.backend import Arrays
from rollcast.accel.cpu.dense import DenseStack
from rollcast.accel.network import Network, with_constants


class Stage(Protocol):
    def infer(self, x: np.ndarray) -> np.ndarray: ...

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]: ...

    def backward(
        self, tape: Any, d_y: np.ndarray, d_parameters: np.ndarray, to_input: bool
    ) -> np.ndarray | None:
        """Overwrite `d_parameters`, and return the input's gradient if asked and able."""


class _Constants:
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


class _Scorer:
    """Applies one stack to each choice's features."""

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
        """The gradient that it returns is for what the other heads read, which it does not."""
        self._stack.backward(tape, d_y.reshape(-1, 1), d_parameters, False)
        return np.zeros((len(d_y), self._shared_width), np.float32) if to_input else None


class _Chain:
    """Stages in a row, each with its span of the parameters."""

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
    def __init__(self, network: Network, parameters: np.ndarray) -> None:
        network.check(parameters)
        self._network = network
        self._encoders = [_encoder(network, i, parameters) for i in range(len(network.encoders))]
        self._heads = [_head(network, i, parameters) for i in range(len(network.heads))]
        own_inputs = [len(network.encoders) if head.scores else None for head in network.heads]
        self._readers = list(zip(self._heads, own_inputs, strict=True))
        self._core = None
        if network.core:
            from rollcast.accel.cpu.recurrent import RecurrentCore

            self._core = RecurrentCore(network.core, network.within("core."), parameters)
        self._learns_below = bool(self._core) or any(chain.stages for chain in self._encoders)
        self._spans = list(pairwise(accumulate((e.width for e in network.encoders), initial=0)))

    def infer(self, inputs: Arrays) -> Arrays:
        x = _join([chain.infer(x) for chain, x in zip(self._encoders, inputs, strict=False)])
        more: list[np.ndarray] = []
        if self._core:
            x, *more = self._core.infer(x, *inputs[-2:])
        return [head.infer(x if at is None else inputs[at]) for head, at in self._readers] + more

    def forward(self, inputs: Arrays) -> tuple[Arrays, Any]:
        encoded = [chain.forward(x) for chain, x in zip(self._encoders, inputs, strict=False)]
        x = _join([y for y, _ in encoded])
        core_tape = None
        more = []
        if self._core:
            x, states, core_tape = self._core.forward(x, *inputs[-2:])
            more = [states]
        headed = [head.forward(x if at is None else inputs[at]) for head, at in self._readers]
        tapes = [tape for _, tape in encoded], core_tape, [tape for _, tape in headed]
        return [y for y, _ in headed] + more, tapes

    def backward(
        self, tape: Any, d_outputs: Arrays, *, to_inputs: bool = False
    ) -> tuple[np.ndarray, Sequence[np.ndarray | None]]:
        encoder_tapes, core_tape, head_tapes = tape
        d_parameters = np.empty(self._network.size, np.float32)
        go_on = to_inputs or self._learns_below
        d_parts = [
            head.backward(head_tape, d_y, d_parameters, go_on)
            for head, head_tape, d_y in zip(self._heads, head_tapes, d_outputs, strict=True)
        ]
        if not go_on:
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


def _encoder(network: Network, index: int, parameters: np.ndarray) -> _Chain:
    """Loads torch, and each kernel, only for a network that needs it."""
    encoder = network.encoders[index]
    chain = _Chain()
    if encoder.convs:
        from rollcast.accel.cpu.conv import ConvStack

        prefix = f"encoder.{index}.conv."
        chain.add(ConvStack(encoder, network.within(prefix), parameters), network.span(prefix))
    if encoder.module:
        from rollcast.accel.cpu.module import ModuleStage

        prefix = f"encoder.{index}.module."
        chain.add(
            ModuleStage(encoder.module, network.within(prefix), parameters), network.span(prefix)
        )
    if encoder.layers:
        span = network.span(f"encoder.{index}.dense.")
        chain.add(DenseStack(encoder.flat_size, encoder.layers, parameters[span]), span)
    return chain


def _head(network: Network, index: int, parameters: np.ndarray) -> _Chain:
    head = network.heads[index]
    chain = _Chain()
    span = network.span(f"head.{index}.dense.")
    stack = DenseStack(head.scores or network.width, head.layers, parameters[span])
    chain.add(_Scorer(stack, network.width) if head.scores else stack, span)
    if head.constants:
        span = network.span(f"head.{index}.constants")
        chain.add(_Constants(parameters[span]), span)
    return chain


def _join(parts: Arrays) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
