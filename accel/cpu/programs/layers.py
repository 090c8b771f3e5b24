"""Dense layers in a program.

A block's activations are [features, rows], so vectors run along the batch however narrow a layer
is, and weights are read where they lie. A layer's input ends with a row of ones. Its bias follows
its weight in the flat buffer, so the two are one matrix, and one product serves both.
"""

import numpy as np

from rollcast.accel.cpu.matmul import (
    ACTIVATIONS,
    LINEAR,
    SLOPES,
    SQUARE,
    multiply,
    transpose_square,
)
from rollcast.accel.cpu.programs.kernel import (
    Block,
    Call,
    Copies,
    Integers,
    Kernel,
    Matrix,
    Vector,
)
from rollcast.accel.cpu.programs.program import LINE_FLOATS, Program, Split
from rollcast.accel.network import Network

_NARROW_UNITS = 4


@Kernel
def gather(block: Block, source: Matrix, order: Integers, out: Matrix) -> None:
    """Copy the block's rows of `source`, as `order` lists them, into the columns of `out`."""
    indexes = order[block.position : block.position + block.rows]
    for feature in range(source.shape[1]):
        for row in range(len(indexes)):
            out[feature, row] = source[np.uint64(indexes[row]), feature]


@Kernel
def scatter(block: Block, source: Matrix, out: Matrix) -> None:
    """Copy the columns of `source` into the block's rows of `out`."""
    for feature in range(len(source)):
        for row in range(block.rows):
            out[np.uint64(block.first + row), feature] = source[feature, row]


@Kernel
def _layer(
    block: Block, weight: Matrix, transposed: int, x: Matrix, out: Matrix, y: Matrix, finish: int
) -> None:
    columns = -(-block.rows // LINE_FLOATS) * LINE_FLOATS
    left = weight.T if transposed else weight
    multiply(left, x, out[:, :columns], y, False, finish)


@Kernel
def _weight_gradient(
    block: Block, x: Matrix, d_y: Matrix, by_row: Matrix, d_weight: Matrix
) -> None:
    for unit in range(0, len(d_y), SQUARE):
        for row in range(0, block.rows, SQUARE):
            transpose_square(d_y, by_row, unit, row)
    multiply(x[:, : block.rows], by_row, d_weight, d_weight, block.continues > 0, LINEAR)


@Kernel
def _narrow_weight_gradient(block: Block, x: Matrix, d_y: Matrix, d_weight: Matrix) -> None:
    """Take a dot product for each weight, since so few units would not fill a vector."""
    for feature in range(len(x)):
        for unit in range(len(d_y)):
            total = d_weight[feature, unit] if block.continues else np.float32(0)
            for row in range(block.rows):
                total += x[feature, row] * d_y[unit, row]
            d_weight[feature, unit] = total


@Kernel
def _repeat(block: Block, values: Vector, out: Matrix) -> None:
    for index in range(len(values)):
        for row in range(block.rows):
            out[index, row] = values[index]


@Kernel
def _sum_rows(block: Block, terms: Matrix, sums: Vector) -> None:
    for index in range(len(sums)):
        total = sums[index] if block.continues else np.float32(0)
        for row in range(block.rows):
            total += terms[index, row]
        sums[index] = total


def layer_input(program: Program, split: Split, width: int, per_shard: bool = False) -> Copies:
    """Return a scratch matrix with `width` rows, and then the row of ones."""
    matrix = program.scratch(width + 1, split.block_rows, split.shards if per_shard else 0)
    matrix.copies[:, width] = 1
    return matrix


class DenseHead:
    """One head of a plain network, with scratch space for a block's activations and gradients.

    With `keeps_tape`, each shard is one block, and its activations last until the next `forward`.
    """

    def __init__(
        self,
        program: Program,
        split: Split,
        network: Network,
        index: int,
        parameters: np.ndarray,
        keeps_tape: bool = False,
    ) -> None:
        network.check(parameters)
        head = network.heads[index]
        self._program = program
        self._batch_rows = split.batch_rows
        self._parameters = parameters
        self._layers = head.layers
        self._units = [layer.units for layer in head.layers]
        self._constants = network.span(f"head.{index}.constants") if head.constants else None
        self._weights = []
        start = network.span(f"head.{index}.").start
        for width, layer in zip([network.width, *self._units], head.layers, strict=False):
            stop = start + (width + layer.bias) * layer.units
            self._weights.append(slice(start, stop))
            start = stop
        outputs = self._units[-1] + head.constants
        self.output = program.scratch(outputs, split.block_rows)
        self.d_output = program.scratch(outputs, split.block_rows)
        """Where the loss must put its gradient, before the calls of `backward`."""
        hidden = self._units[:-1]
        self._ys = [
            *(layer_input(program, split, units, keeps_tape) for units in hidden),
            self.output,
        ]
        self._d_ys = [*(program.scratch(x, split.block_rows) for x in hidden), self.d_output]
        self._by_row = program.scratch(split.block_rows, max(self._units))

    def forward(self, x: Copies, parameters: np.ndarray | None = None) -> list[Call]:
        """Return the calls that fill `output`. `parameters` may be a target network's."""
        parameters = self._parameters if parameters is None else parameters
        calls = []
        for index, (source, layer) in enumerate(zip([x, *self._ys], self._layers, strict=False)):
            y = self._ys[index].part(slice(layer.units))
            weight = self._counted(self._weight(parameters, index))
            calls.append(_layer(weight, 1, source, y, y, ACTIVATIONS[layer.activation]))
        if self._constants:
            rest = self.output.part(slice(self._units[-1], None))
            calls.append(_repeat(parameters[self._constants], rest))
        return calls

    def backward(self, x: Copies, gradient: Copies) -> list[Call]:
        """Return the calls that put the head's part of the parameters' gradient in `gradient`."""
        calls = []
        if self._constants:
            rest = self.d_output.part(slice(self._units[-1], None))
            calls.append(_sum_rows(rest, gradient.part(self._constants)))
        for index in reversed(range(len(self._layers))):
            d_weight = self._weight(gradient.copies, index)
            inputs = [x, *self._ys][index].part(slice(d_weight.shape[1]))
            d_y = self._d_ys[index].part(slice(self._units[index]))
            self._counted(d_weight[0])
            out = gradient._replace(copies=d_weight)
            if self._units[index] <= _NARROW_UNITS:
                calls.append(_narrow_weight_gradient(inputs, d_y, out))
            else:
                calls.append(_weight_gradient(inputs, d_y, self._by_row, out))
            if index:
                calls.append(self._through(index))
        return calls

    def backward_to_input(self, features: slice, d_x: Copies) -> list[Call]:
        """Return the calls that put the gradient for some of the input's features in `d_x`."""
        calls = [self._through(index) for index in range(len(self._layers) - 1, 0, -1)]
        return [*calls, self.input_gradient(features, d_x)]

    def input_gradient(self, features: slice, d_x: Copies) -> Call:
        """Return the last of those calls, which is all that is needed after `backward`."""
        weight = self._counted(self._weight(self._parameters, 0)[features])
        return _layer(weight, 0, self._d_ys[0], d_x, d_x, LINEAR)

    def _through(self, index: int) -> Call:
        """Return the call that takes a layer's gradient back through the activation before it."""
        weight = self._counted(self._weight(self._parameters, index)[: self._units[index - 1]])
        slope = SLOPES[self._layers[index - 1].activation]
        d_x = self._d_ys[index - 1]
        return _layer(weight, 0, self._d_ys[index], d_x, self._ys[index - 1], slope)

    def _weight(self, flat: np.ndarray, index: int) -> np.ndarray:
        """Return a view of a layer's weight, with any bias as its last row."""
        return flat[..., self._weights[index]].reshape(*flat.shape[:-1], -1, self._units[index])

    def _counted(self, weight: np.ndarray) -> np.ndarray:
        self._program.work += weight.size * self._batch_rows
        return weight
