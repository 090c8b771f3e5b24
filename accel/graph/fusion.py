"""Groups a graph's nodes into kernels: loops that each write one array and reduce at most once."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

from rollcast.accel.graph.ir import (
    ELEMENTWISE,
    REDUCTIONS,
    Graph,
    Node,
    Shape,
    View,
    compose,
    nodes_of,
    row_major,
)

_MAX_INLINED = 48
"""The most operations in a kernel. A long chain, as in a recurrent core, is cut into like parts."""


class Step(NamedTuple):
    """One operation in a kernel's loop."""

    op: str
    """The operation: `load`, `iota`, `const`, an elementwise one or a reduction."""
    dtype: str
    inputs: tuple[int, ...] = ()
    """The numbers of earlier steps. Those of a `load` are its indexes."""
    attribute: Any = None
    """A `const`'s number, or the view that a `load` or an `iota` reads. That has the kernel's axes,
    and then one for each index."""


@dataclass(eq=False)
class Kernel:
    """Computes the last of its steps for each element of `target`. A `call` has only loads."""

    target: View
    value: View
    reduced: Shape = ()
    """The axes that its reduction runs over. They follow the target's."""
    steps: list[Step] = field(default_factory=list)
    call: Callable[..., None] | None = None
    inlined: int = 0

    @property
    def shape(self) -> Shape:
        return self.target.shape + self.reduced

    @property
    def loads(self) -> list[View]:
        return [step.attribute for step in self.steps if step.op == "load"]


class _Use(NamedTuple):
    kernel: Kernel
    view: View
    is_reduced: bool = False
    needs_memory: bool = False


MayInline = Callable[[Kernel, View], bool]
"""A backend's test of whether a node, seen through this view, may be computed inside a kernel."""


def fuse(graph: Graph, may_inline: MayInline = lambda *_: True) -> list[Kernel]:
    """Return the kernels that compute the graph's nodes, in order. None writes to an input."""
    uses: defaultdict[Node, dict[_Use, None]] = defaultdict(dict)
    inlined: dict[tuple[Kernel, View], list[View]] = {}
    kernels = []
    written = {value.node for _, value in graph}

    def use_arguments(node: Node, use: _Use, args: list[View]) -> None:
        inlined[use.kernel, use.view] = args
        use.kernel.inlined += 1
        if node.op in REDUCTIONS:
            use.kernel.reduced = args[0].shape[len(use.view.shape) :]
        for number, arg in enumerate(args):
            needs_memory = node.op in ("dot", "call") or (node.op == "gather" and not number)
            is_reduced = use.is_reduced or node.op in REDUCTIONS
            uses[arg.node][_Use(use.kernel, arg, is_reduced, needs_memory)] = None

    for node in reversed(nodes_of(graph)):
        if not node.args:
            if node.op in ("const", "iota") and any(use.needs_memory for use in uses[node]):
                kernels.append(Kernel(node.whole, node.whole))
            continue
        if len(uses[node]) == 1 and node not in written:
            (use,) = uses[node]
            if (args := _inlined_arguments(use)) and may_inline(use.kernel, use.view):
                use_arguments(node, use, args)
                continue
        if node.op == "assemble":
            for place, value in reversed(list(zip(node.attribute, node.args, strict=True))):
                kernels.append(Kernel(View(node, *place), value))
                uses[value.node][_Use(kernels[-1], value)] = None
        else:
            call = node.attribute if node.op == "call" else None
            kernels.append(Kernel(node.whole, node.whole, call=call))
            use_arguments(node, _Use(kernels[-1], node.whole), list(node.args))
    for kernel in kernels:
        _list_steps(kernel, inlined)
    return kernels[::-1]


def copy_kernel(target: View, source: View) -> Kernel:
    kernel = Kernel(target, source)
    _list_steps(kernel, {})
    return kernel


def _inlined_arguments(use: _Use) -> list[View] | None:
    """Return a node's arguments over its one user's axes, unless it must be stored."""
    kernel, view, is_reduced, needs_memory = use
    node = view.node
    if needs_memory or view.size > node.size or kernel.inlined >= _MAX_INLINED:
        return None
    if node.op in REDUCTIONS:
        if is_reduced or kernel.reduced:
            return None
    elif node.op not in ELEMENTWISE and node.op != "gather":
        return None
    args = []
    rank = len(node.shape)
    for arg in node.args:
        if not (found := compose(*view[1:], node.shape, arg.strides[:rank])):
            return None
        shape = view.shape + arg.shape[rank:]
        args.append(View(arg.node, shape, found[0] + arg.strides[rank:], arg.offset + found[1]))
    return args


def _list_steps(kernel: Kernel, inlined: dict[tuple[Kernel, View], list[View]]) -> None:
    numbers: dict[View, int] = {}

    def add(step: Step) -> int:
        kernel.steps.append(step)
        return len(kernel.steps) - 1

    def read(op: str, view: View, indexes: tuple[int, ...] = ()) -> int:
        if len(view.shape) - len(indexes) < len(kernel.shape) and not kernel.call:
            view = view.insert(len(kernel.target.shape), *kernel.reduced)
        return add(Step(op, view.dtype, indexes, view))

    def step_for(view: View) -> int:
        node = view.node
        if view not in numbers:
            args = inlined.get((kernel, view))
            if node.op == "const":
                numbers[view] = add(Step("const", node.dtype, (), node.attribute))
            elif args is None:
                numbers[view] = read("iota" if node.op == "iota" else "load", view)
            elif node.op == "gather":
                numbers[view] = read("load", args[0], tuple(map(step_for, args[1:])))
            elif node.op == "dot":
                numbers[view] = add(Step("dot", node.dtype, tuple(read("load", x) for x in args)))
            else:
                numbers[view] = add(Step(node.op, node.dtype, tuple(map(step_for, args))))
        return numbers[view]

    if kernel.call:
        for arg in kernel.value.node.args:
            read("load", arg)
    else:
        step_for(kernel.value)


class Plan(NamedTuple):
    """Kernels in an order that can run, with what each must wait for."""

    kernels: list[Kernel]
    needs: dict[Kernel, dict[Kernel, None]]
    homes: dict[Node, View]
    """The nodes that are computed straight into the arrays that they are written to."""


def add_writes(graph: Graph, kernels: list[Kernel]) -> Plan:
    """Schedule the writes: in place if all else can read the old values first, or else as copies.

    The graph must have been through `with_stored_values`.
    """
    makers: defaultdict[Node, list[Kernel]] = defaultdict(list)
    readers: defaultdict[Node, list[tuple[Kernel, View]]] = defaultdict(list)
    needs: dict[Kernel, dict[Kernel, None]] = {}
    users: defaultdict[Kernel, list[Kernel]] = defaultdict(list)

    def wait(kernel: Kernel, others: list[Kernel]) -> None:
        needs.setdefault(kernel, {}).update(dict.fromkeys(others))
        for other in others:
            users[other].append(kernel)

    def add(kernel: Kernel) -> None:
        earlier = makers[kernel.target.node]
        wait(kernel, [x for x in earlier if overlap(x.target, kernel.target)])
        for view in kernel.loads:
            wait(kernel, makers[view.node])
            readers[view.node].append((kernel, view))
        earlier.append(kernel)

    def descendants(kernel: Kernel) -> Iterator[Kernel]:
        seen = {kernel}
        stack = [kernel]
        while stack:
            new = set(users[stack.pop()]) - seen
            seen |= new
            stack += new
            yield from new

    for kernel in kernels:
        add(kernel)
    homes: dict[Node, View] = {}
    copies = []
    for target, value in graph:
        old = [(x, view) for x, view in readers[target.node] if overlap(view, target)]
        own = makers[value.node]
        others = [x for x, _ in old if x not in own]
        fits = value.is_whole and value.node not in homes and _is_dense(target)
        fits = fits and not any(overlap(x, target) for x, _ in graph if x is not target)
        # A kernel may read each element just before it overwrites that one.
        same = value.node.whole._replace(node=target.node, offset=target.offset)
        is_simple = len(own) == 1 and not (own[0].call and len(own[0].loads) > 1)
        fits = fits and all(view == same and is_simple for x, view in old if x in own)
        if fits and not (others and any(set(others) & set(descendants(x)) for x in own)):
            homes[value.node] = target
            for kernel in own:
                wait(kernel, others)
        else:
            copies.append((copy_kernel(target, value), [x for x, _ in old]))
    for kernel, old_readers in copies:
        earlier = [x for x in makers[kernel.target.node] if overlap(x.target, kernel.target)]
        wait(kernel, old_readers + earlier + makers[kernel.value.node])
        makers[kernel.target.node].append(kernel)
    return Plan(_in_order(needs), needs, homes)


def with_stored_values(graph: Graph) -> Graph:
    """Make each written value a whole node of its own, so that no write reads an input."""
    return tuple(
        write
        if write.value.node.args and write.value.is_whole
        else write._replace(
            value=Node("copy", (write.value,), write.value.shape, write.value.dtype).whole
        )
        for write in graph
    )


def _in_order(needs: dict[Kernel, dict[Kernel, None]]) -> list[Kernel]:
    """Return the kernels in the order of their nodes, with any that must wait put off."""
    kernels = list(needs)
    number = {kernel: n for n, kernel in enumerate(kernels)}
    sorter = TopologicalSorter(needs)
    sorter.prepare()
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        ready = sorted([*ready, *(number[kernel] for kernel in sorter.get_ready())], reverse=True)
        ordered.append(kernels[ready.pop()])
        sorter.done(ordered[-1])
    return ordered


def _is_dense(view: View) -> bool:
    return view.strides == row_major(view.shape)


def overlap(one: View, other: View) -> bool:
    if one.node is not other.node:
        return False
    return one.span[0] < other.span[1] and other.span[0] < one.span[1]
