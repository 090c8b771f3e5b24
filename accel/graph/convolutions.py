"""Expands convolutions and their gradients into products of strided views."""

import math

from rollcast.accel.graph.build import apply, pad, reduce, windows
from rollcast.accel.graph.ir import Graph, Node, Shape, View, rewrite


def expand_convolutions(graph: Graph) -> Graph:
    def expanded(node: Node, _: Node) -> View | None:
        if node.op == "conv":
            x, weight, bias = node.args
            return convolve(x, weight, bias, node.attribute)
        if node.op.startswith("conv"):
            gradient = _weight_gradient if node.op == "conv_weight_grad" else _input_gradient
            return gradient(node.args[0], node.args[1], node.attribute, node.shape[2:])
        return None

    return rewrite(graph, expanded)


def convolve(x: View, weight: View, bias: View, stride: Shape) -> View:
    """Return [N, out, rows, columns] for [N, in, height, width] and a [out, in, *kernel] weight."""
    patches = windows(x, weight.shape[2:], stride).permute([0, 2, 3, 1, 4, 5])
    count, *sides = patches.shape[:3]
    pair = patches.insert(1, weight.shape[0]), weight.insert(1, *sides).insert(0, count)
    return apply("add", reduce("dot", pair, [4, 5, 6]).permute(range(4)), bias.insert(1, 1, 1))


def _weight_gradient(d_y: View, x: View, stride: Shape, kernel: Shape) -> View:
    patches = windows(x, kernel, stride).permute([1, 4, 5, 2, 3, 0])
    d_y = d_y.permute([1, 2, 3, 0])
    pair = patches.insert(0, d_y.shape[0]), d_y.insert(1, *patches.shape[:3])
    return reduce("dot", pair, [4, 5, 6]).permute(range(4))


def _input_gradient(d_y: View, weight: View, stride: Shape, sides: Shape) -> View:
    """Return the input's gradient. Each position in a stride is a channel, to skip zeros."""
    outputs, inputs, *kernel = weight.shape
    taps = [math.ceil(size / step) for size, step in zip(kernel, stride, strict=True)]
    weight = pad(weight, [(0, n * s - k) for n, s, k in zip(taps, stride, kernel, strict=True)])
    weight = weight.reshape((outputs, inputs, taps[0], stride[0], taps[1], stride[1]))
    for axis, size in zip((2, 4), taps, strict=True):
        weight = weight.narrow(axis, size - 1, size, -1)
    patches = windows(pad(d_y, [(n - 1, n - 1) for n in taps]), tuple(taps), (1, 1))
    count, _, rows, columns = patches.shape[:4]
    patches = patches.permute([0, 2, 3, 1, 4, 5]).insert(3, stride[1]).insert(2, stride[0])
    weight = weight.permute([1, 3, 5, 0, 2, 4]).insert(2, columns).insert(1, rows).insert(0, count)
    d_x = reduce("dot", (patches.insert(1, inputs), weight), [6, 7, 8])
    d_x = d_x.reshape((count, inputs, rows * stride[0], columns * stride[1]))
    return pad(d_x, [(0, side - n) for side, n in zip(sides, d_x.shape[2:], strict=True)])
