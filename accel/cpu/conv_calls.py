"""Hands convolutions of large images of bytes to `conv/`, and turns the others into products."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from rollcast.accel.cpu.rows import BlockCall, call_block_size
from rollcast.accel.graph import build
from rollcast.accel.graph.convolutions import expand_convolutions
from rollcast.accel.graph.ir import Graph, Node, View, Write, nodes_of, row_major

_LARGE_IMAGE = 1000
"""The number of pixels from which finding an image's repeated windows pays off."""
_CHANNELS_FIRST = 0, 3, 1, 2
_CHANNELS_LAST = 0, 2, 3, 1


def lower_convolutions(graph: Graph) -> Graph:
    if any(node.op.startswith("conv") for node in nodes_of(graph)):
        graph = expand_convolutions(_share_windows(graph))
    return graph


def _share_windows(graph: Graph) -> Graph:
    """Give each chain of convolutions and ReLUs on bytes, and its gradients, to a `ConvStack`."""
    nodes = nodes_of(graph)
    users: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for arg in node.args:
            users[arg.node].append(node)

    def user(of: Node | None, op: str, position: int = 0, view: View | None = None) -> Node | None:
        """Return the only `op` that reads a node through `view`, or else whole, or return None."""
        uses = [(x, x.args[position]) for x in users[of] if x.op == op] if of else []
        found = [x for x, arg in uses if arg.node is of and (arg == view if view else arg.is_whole)]
        return found[0] if len(found) == 1 else None

    replacements: dict[Node, Callable[[Callable[[View], View]], View]] = {}
    for node in nodes:
        if node.op != "conv" or not (source := _bytes_behind(node.args[0])):
            continue
        convs: list[Node] = []
        relus: list[Node] = []
        conv: Node | None = node
        while conv and _is_square(conv) and (relu := user(conv, "relu")):
            if convs and conv.args[0].shape != convs[-1].shape:
                break
            convs.append(conv)
            relus.append(relu)
            conv = user(relu, "conv")
        if convs and math.prod(source[0].shape[2:]) >= _LARGE_IMAGE:
            replacements |= _stack_replacements(source, convs, relus, user)

    # A call needs nodes from before and after those that it replaces, so it is built on demand.
    rebuilt: dict[Node, View] = {}

    def moved(view: View) -> View:
        pending = [view.node]
        while pending:
            node = pending[-1]
            waiting = [x.node for x in node.args if x.node not in rebuilt]
            if node in rebuilt:
                pending.pop()
            elif node in replacements:
                rebuilt[node] = replacements[node](moved)
            elif waiting:
                pending += waiting
            else:
                args = tuple(map(moved, node.args))
                rebuilt[node] = Node(node.op, args, node.shape, node.dtype, node.attribute).whole
        return rebuilt[view.node].restride(*view[1:])

    return tuple(Write(moved(target), moved(value)) for target, value in graph)


def _stack_replacements(
    source: tuple[View, float], convs: list[Node], relus: list[Node], user: Callable[..., Any]
) -> dict[Node, Any]:
    from rollcast.accel.cpu.conv import ConvStack  # only images need its kernels

    pixels, scale = source
    tensors = [view for conv in convs for view in conv.args[1:]]
    layers = [(conv.args[1].shape[2], conv.attribute[0]) for conv in convs]
    stack = ConvStack(pixels.shape[2:], layers, scale)
    work = sum(conv.size * conv.args[1].size // conv.shape[1] for conv in convs)
    shape = convs[-1].whole.permute(_CHANNELS_LAST).shape
    made: dict[str, View] = {}

    def outputs(moved: Callable[[View], View]) -> View:
        if "outputs" not in made:
            args = tuple(map(moved, [pixels, *tensors]))
            call = BlockCall(stack.forward, 1, work, is_batch=True)
            made["outputs"] = Node("call", args, shape, "float32", call).whole
        return made["outputs"]

    replacements: dict[Node, Any] = {relus[-1]: lambda x: outputs(x).permute(_CHANNELS_FIRST)}
    slopes = [user(relus[-1], "relu_grad", 1)]
    for conv, relu in zip(convs[:0:-1], relus[-2::-1], strict=True):
        earlier = user(slopes[0], "conv_input_grad")
        slope = user(earlier, "relu_grad")
        is_chained = slope and slope.args[1].node is relu and earlier.args[1] == conv.args[1]
        slopes.insert(0, slope if is_chained else None)
    if not all(slopes):
        return replacements
    stack.keeps_tape = True

    def gradient(moved: Callable[[View], View], number: int) -> View:
        if "gradients" not in made:
            d_outputs = moved(slopes[-1].args[0]).reshape(convs[-1].shape).permute(_CHANNELS_LAST)
            args = outputs(moved), d_outputs, *map(moved, tensors)
            blocks = math.ceil(shape[0] / call_block_size(shape[0]))
            call = BlockCall(stack.backward, 2, 2 * work, is_batch=True, gives_parts=True)
            parts = Node("call", args, (blocks, sum(x.size for x in tensors)), "float32", call)
            made["gradients"] = build.reduce("sum", [parts.whole], [0])
        own = tensors[number].permute(_CHANNELS_LAST) if number % 2 == 0 else tensors[number]
        start = sum(x.size for x in tensors[:number])
        found = made["gradients"].restride(own.shape, row_major(own.shape), start)
        return found.permute(_CHANNELS_FIRST) if number % 2 == 0 else found

    for layer, (conv, slope) in enumerate(zip(convs, slopes, strict=True)):
        d_weight = user(slope, "conv_weight_grad")
        if d_weight and d_weight.args[1] == conv.args[0]:
            replacements[d_weight] = partial(gradient, number=2 * layer)
        by_channel = build.reduce("sum", [slope.whole.reshape(conv.shape)], [0, 2, 3]).node.args[0]
        d_bias = user(slope, "sum", 0, by_channel)
        if d_bias and d_bias.shape == conv.shape[1:2]:
            replacements[d_bias] = partial(gradient, number=2 * layer + 1)
    return replacements


def _is_square(conv: Node) -> bool:
    weight = conv.args[1]
    is_square = weight.shape[2] == weight.shape[3] and conv.attribute[0] == conv.attribute[1]
    return is_square and conv.dtype == "float32"


def _bytes_behind(view: View) -> tuple[View, float] | None:
    """Return the bytes of which a view is a multiple, and the factor, if it is one."""
    node = view.node
    if node.dtype in ("uint8", "int8"):
        return view, 1.0
    is_scaling = node.op in ("mul", "div") and node.args[1].node.op == "const"
    is_scaling = is_scaling and 0 < abs(node.args[1].node.attribute) < math.inf
    is_same = node.op in ("copy", "cast") and "float" in node.dtype
    if not (is_scaling or is_same) or not (found := _bytes_behind(node.args[0])):
        return None
    factor = node.args[1].node.attribute if is_scaling else 1
    return found[0].restride(*view[1:]), found[1] * (1 / factor if node.op == "div" else factor)
