"""A plain network's forward and backward passes on a large batch, each as a program."""

import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from rollcast.accel.backend import Arrays
from rollcast.accel.cpu.programs.layers import DenseHead, gather, layer_input, scatter
from rollcast.accel.cpu.programs.program import Program, split_rows
from rollcast.accel.cpu.programs.steps import new_gradient
from rollcast.accel.network import Network

_LEAST_SHARD_ROWS = 128
_SPARE_PASSES = 4


class _Passes:
    """The programs for one number of rows, and the activations of their latest forward pass."""

    def __init__(
        self,
        new_program: Callable[[], Program],
        network: Network,
        parameters: np.ndarray,
        rows: int,
    ) -> None:
        split = split_rows(rows, _LEAST_SHARD_ROWS)
        self.rows = rows
        self._split = split.without_blocks()
        self._new_program = new_program
        self._network = network
        self._order = np.arange(rows)
        self._forward = new_program()
        self._backward: dict[bool, Program] = {}
        self._gradient = new_gradient(self._forward, split, parameters)
        self._x = layer_input(self._forward, self._split, network.width)
        self._heads = [
            DenseHead(self._forward, self._split, network, index, parameters, keeps_tape=True)
            for index in range(len(network.heads))
        ]
        self._inputs = np.zeros((rows, network.width), np.float32)
        self._d_inputs = np.zeros((len(self._heads), rows, network.width), np.float32)
        self._outputs = [np.zeros((rows, x.output.copies.shape[1]), "f4") for x in self._heads]
        self._read = gather(self._inputs, self._order, self._x)
        lists = [
            [self._read, *head.forward(self._x), scatter(head.output, output)]
            for head, output in zip(self._heads, self._outputs, strict=True)
        ]
        self._forward.add_phase(self._split, *lists)

    def forward(self, inputs: Arrays) -> Arrays:
        np.concatenate(inputs, axis=1, out=self._inputs)
        self._forward.run(1)
        return [output.copy() for output in self._outputs]

    def backward(self, d_outputs: Arrays, to_inputs: bool) -> tuple[np.ndarray, Arrays]:
        if to_inputs not in self._backward:
            self._backward[to_inputs] = self._build_backward(to_inputs)
        for buffer, d_output in zip(self._outputs, d_outputs, strict=True):
            buffer[:] = d_output
        self._backward[to_inputs].run(1)
        # The learner reports a gradient that is not finite, so NumPy need not warn of one.
        with np.errstate(all="ignore"):
            gradient = self._gradient.copies[:, : self._network.size].sum(axis=0)
            if not to_inputs:
                return gradient, ()
            edges = list(accumulate(encoder.width for encoder in self._network.encoders))
            return gradient, np.split(self._d_inputs.sum(axis=0), edges[:-1], axis=1)

    def _build_backward(self, to_inputs: bool) -> Program:
        program = self._new_program()
        program.work = 2 * self._network.size * self.rows
        d_x = program.scratch(self._network.width, self._split.block_rows)
        lists = []
        for head, d_output, d_input in zip(self._heads, self._outputs, self._d_inputs, strict=True):
            calls = [self._read, gather(d_output, self._order, head.d_output)]
            calls += head.backward(self._x, self._gradient)
            if to_inputs:
                calls += [head.input_gradient(slice(self._network.width), d_x)]
                calls += [scatter(d_x, d_input)]
            lists.append(calls)
        program.add_phase(self._split, *lists)
        return program


class Tape:
    """Holds a forward pass's activations. Once it is dropped, their buffers are used again."""

    def __init__(self, passes: _Passes) -> None:
        self._passes = passes

    def backward(
        self, d_outputs: Arrays, to_inputs: bool
    ) -> tuple[np.ndarray, Sequence[np.ndarray | None]]:
        return self._passes.backward(d_outputs, to_inputs)


class TapedForward:
    """A plain network's `Model.forward`."""

    def __init__(
        self, new_program: Callable[[], Program], network: Network, parameters: np.ndarray
    ) -> None:
        self._parts = new_program, network, parameters
        self._spare: list[_Passes] = []

    def __call__(self, inputs: Arrays) -> tuple[Arrays, Tape]:
        rows = len(inputs[0])
        fitting = [spare for spare in self._spare if spare.rows == rows]
        passes = fitting[-1] if fitting else _Passes(*self._parts, rows)
        others = [spare for spare in self._spare if spare is not passes]
        self._spare[:] = others[-_SPARE_PASSES:]
        tape = Tape(passes)
        weakref.finalize(tape, self._spare.append, passes)
        return passes.forward(inputs), tape
