"""Replays a function as a captured graph, once it has shown that it always does the same work.

A graph repeats the operations of one call, on the same memory, and runs no Python. So a function
is first run eagerly and traced. It is captured only if two traces are equal and neither needs the
host. Otherwise it goes on running eagerly, which is slower and always right.
"""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

log = logging.getLogger(__name__)
Work = Callable[[], None]
"""A function that reads and writes only tensors that outlive it."""
_MAX_GRAPHS = 16
_MAX_CHANGES = 3
"""Work that has changed this often is not worth capturing again."""
_CONSTANTS = (bool, int, float, str, torch.dtype, type(None))
_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_")


class Capturer(Protocol):
    def warm_up(self, work: Work) -> None:
        """Run the work eagerly, as it would run in a capture."""

    def capture(self, work: Work) -> Work:
        """Record the work without doing it. Return a function that does it."""


@dataclass
class _Graph:
    calls: int = 0
    trace: list[Any] | None = None
    """The operations of the latest traced call."""
    is_checked: bool = False
    """Whether the last two traces were equal."""
    replay: Work | None = None
    changes: int = 0


class Graphs:
    """Runs each kind of work, as a graph where it can. Without a capturer, all of it is eager."""

    def __init__(self, device: torch.device, capturer: Capturer | None) -> None:
        self._device = device
        self._capturer = capturer
        self._graphs: dict[Hashable, _Graph] = {}

    @property
    def enabled(self) -> bool:
        return self._capturer is not None

    def run(self, key: Hashable, work: Work) -> None:
        """Do the work. Calls with equal keys should do the same operations."""
        capturer = self._capturer
        if not capturer or (key not in self._graphs and len(self._graphs) == _MAX_GRAPHS):
            work()
            return
        graph = self._graphs.setdefault(key, _Graph())
        graph.calls += 1
        if graph.calls == 1:  # the first call may set things up
            capturer.warm_up(work)
        elif not graph.is_checked:
            self._trace(graph, work, capturer)
        else:
            try:
                graph.replay = graph.replay or capturer.capture(work)
            except RuntimeError as error:
                self.disable(f"its capture failed: {str(error).partition(chr(10))[0]}")
            (graph.replay or work)()

    def check_again(self) -> None:
        """Trace each graph's next call, in case Python values that it depends on have changed."""
        for graph in self._graphs.values():
            graph.is_checked = False

    def clear(self) -> None:
        """Forget every graph, since the tensors or the settings that they read have changed."""
        self._graphs.clear()

    def disable(self, reason: str | None = None) -> None:
        """Run everything eagerly from now on, and say why if there is a `reason`."""
        if self._capturer and reason:
            log.warning("The update runs eagerly and not as a CUDA graph, since %s.", reason)
        self._capturer = None
        self.clear()

    def _trace(self, graph: _Graph, work: Work, capturer: Capturer) -> None:
        tracer = _Tracer(self._device)

        def traced() -> None:
            with tracer:
                work()

        capturer.warm_up(traced)
        graph.is_checked = tracer.operations == graph.trace
        if graph.trace is not None and not graph.is_checked:
            graph.changes += 1
            graph.replay = None
        graph.trace = tracer.operations
        if tracer.host_operation:
            self.disable(f"it needs the host for {tracer.host_operation}")
        elif graph.changes >= _MAX_CHANGES:
            self.disable("its operations or their constants keep changing")


class _Tracer(TorchDispatchMode):
    """Lists the operations that run, with their constants and the addresses of their inputs."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.operations: list[Any] = []
        self.host_operation: str | None = None
        self._device = device
        self._made: set[int] = set()
        """The storage that these operations made, whose address differs from call to call."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        given = tree_leaves((args, kwargs))
        self.operations.append((func, *map(self._describe, given)))
        result = func(*args, **kwargs or {})
        inputs = [x for x in given if isinstance(x, torch.Tensor)]
        outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self._made |= set(map(_address, outputs)) - set(map(_address, inputs))
        if _reads_values(func, args) or self._crosses_devices(inputs, outputs):
            self.host_operation = self.host_operation or func.name()
        return result

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return repr(value) if isinstance(value, _CONSTANTS) else type(value)
        if value.device.type != self._device.type and not value.ndim:
            return repr(value.item())
        return value.shape, value.dtype, _address(value) in self._made or value.data_ptr()

    def _crosses_devices(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
        """A host tensor with no dimensions is passed to a kernel as a constant, which is fine."""
        kind = self._device.type
        reads_device = any(x.device.type == kind for x in inputs)
        if reads_device and any(x.device.type != kind and x.numel() for x in outputs[:1]):
            return True
        return any(x.device.type != kind and x.ndim and x.numel() for x in inputs + outputs)


def _reads_values(func: Any, args: Any) -> bool:
    """Return whether an operation's result or its shape has to be known on the host."""
    name = func.name().partition(".")[0]
    if name in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return name == "aten::lift_fresh" or bool(needs_values & set(func.tags))


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
