"""Finds a policy's dense layers in its acting graph, for programs that can run only those."""

from collections import defaultdict
from collections.abc import Callable
from typing import Literal, NamedTuple, cast

import numpy as np

from rollcast.accel.graph.ir import Graph, Node, View, nodes_of, rewrite, tidy

Activation = Literal["linear", "tanh", "relu"]
PARAMETERS = "parameters"


class DenseLayer(NamedTuple):
    inputs: int
    units: int
    activation: Activation
    bias: bool
    start: int
    """The offset of its [inputs, units] weight in the parameters. Any bias follows that."""

    def tensors(self, parameters: np.ndarray) -> list[np.ndarray]:
        """Return its weight and, if it has one, its bias."""
        size = (self.inputs + self.bias) * self.units
        rows = parameters.reshape(-1)[self.start : self.start + size].reshape(-1, self.units)
        return [rows[: self.inputs], *rows[self.inputs :]]


class DenseHeads(NamedTuple):
    """Chains of dense layers that all read one vector. The last layer of each is linear."""

    heads: list[list[DenseLayer]]
    """Each head's layers, with the heads in the order of the parameters."""
    source: View
    """The vector that the heads read, after any axes of rows."""
    outputs: list[Node]

    @property
    def width(self) -> int:
        return self.source.shape[-1]


class _Found(NamedTuple):
    layer: DenseLayer
    source: View
    output: Node


def dense_heads(graph: Graph, batched: bool = False) -> DenseHeads | None:
    """Return the graph's heads, or None if it has any other kind of layer, or has none.

    The graph is for one row, unless it is `batched`.
    """
    nodes = nodes_of(graph)
    users: defaultdict[Node, list[Node]] = defaultdict(list)
    for user, view in [*((x, arg) for x in nodes for arg in x.args), *_results(graph)]:
        users[view.node].append(user)
    learned: set[Node] = set()
    after_a_layer: set[Node] = set()
    chains: list[list[_Found]] = []
    for node in nodes:
        args = {arg.node for arg in node.args}
        if found := _layer_at(node, users):
            if found.source.node not in learned:
                chains.append([found])
            elif not any(_extend(chain, found, users) for chain in chains):
                return None
        elif node.op in ("dot", "conv") and (args & learned) - after_a_layer:
            return None
        if found or args & after_a_layer:
            after_a_layer.add(node)
        if _is_parameters(node) or args & learned:
            learned.add(node)
    if len({chain[0].source for chain in chains}) != 1:
        return None
    source = chains[0][0].source
    if not batched and source.size > source.shape[-1]:  # as when it scores each action's features
        return None
    chains.sort(key=lambda chain: chain[0].layer.start)
    heads = [[found.layer for found in chain] for chain in chains]
    return DenseHeads(heads, source, [chain[-1].output for chain in chains])


def replace_heads(graph: Graph, dense: DenseHeads, call: Callable[..., None]) -> Graph:
    """Replace the heads with `call(x, y)`, which fills y with their outputs for [rows, width] x."""
    rows = dense.source.size // dense.width
    widths = [head[-1].units for head in dense.heads]
    outputs: dict[Node, View] = {}

    def replaced(new: Node, old: Node) -> View | None:
        if old is dense.source.node:
            x = dense.source._replace(node=new).reshape((rows, dense.width))
            y = Node("call", (x,), (rows, sum(widths)), "float32", call).whole
            for head, node in enumerate(dense.outputs):
                outputs[node] = y.narrow(1, sum(widths[:head]), widths[head])
        return outputs.get(old)

    return rewrite(graph, replaced)


def _results(graph: Graph) -> list[tuple[Node, View]]:
    return [(target.node, value) for target, value in graph]


def _is_parameters(node: Node) -> bool:
    return node.op == "input" and node.attribute == PARAMETERS


def _layer_at(node: Node, users: dict[Node, list[Node]]) -> _Found | None:
    """Return the linear layer whose product this node is, if it is one."""
    if node.op not in ("dot", "mul") or not _is_parameters(node.args[1].node):
        return None
    rank = len(node.shape)
    args = list(node.args)
    # A product has no axis for a single input, or for a single unit.
    if node.op == "mul":
        args = [arg.insert(rank, 1) for arg in args]
    if not any(args[1].strides[:rank]):
        args = [arg.insert(rank, 1) for arg in args]
    x, weight = args
    *rows, units, inputs = weight.shape
    outer = (0,) * len(rows)
    if weight.strides != (*outer, *tidy((units, inputs), (1, units))) or x.strides[-2]:
        return None
    shape = node.shape
    bias = View(weight.node, shape, weight.strides[:rank], weight.offset + inputs * units)
    (user, *others) = users[node]
    has_bias = not others and user.op == "add" and user.args == (node.whole, bias)
    layer = DenseLayer(inputs, units, "linear", has_bias, weight.offset)
    return _Found(layer, x.permute([*range(len(rows)), -1]), user if has_bias else node)


def _extend(chain: list[_Found], found: _Found, users: dict[Node, list[Node]]) -> bool:
    """Add a layer to a chain, if it alone reads the chain's output. Return whether it does."""
    last = chain[-1]
    node = found.source.node
    activation: Activation = "linear"
    if node.op in ("tanh", "relu") and node.args[0] == last.output.whole:
        activation = cast(Activation, node.op)
    elif node is not last.output:
        return False
    is_shared = len(users[node]) > 1 or len(users[last.output]) > 1
    if is_shared or not found.source.is_whole or found.layer.inputs != last.layer.units:
        return False
    chain[-1:] = last._replace(layer=last.layer._replace(activation=activation)), found
    return True
