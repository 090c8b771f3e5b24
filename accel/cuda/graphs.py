"""Runs inference as a CUDA graph, captured once for each input shape and used for all weights."""

from collections.abc import Callable

import torch

from rollcast.accel.backend import Arrays
from rollcast.accel.cuda.memory import TorchMemory
from rollcast.accel.cuda.torch_model import TorchModel, to_device, to_host
from rollcast.accel.torch_network import Tensors, TorchNetwork

Capture = Callable[[Callable[[], Tensors]], tuple[Callable[[], None], Tensors]]

_WARM_UP_RUNS = 3
_MAX_GRAPHS = 4
"""Actors use one batch shape. The rare batch of another shape is not worth a graph."""


def capture_graph(run: Callable[[], Tensors]) -> tuple[Callable[[], None], Tensors]:
    """Capture `run`. Return a function that replays it, and the tensors that a replay writes."""
    side_stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        for _ in range(_WARM_UP_RUNS):
            run()
    torch.cuda.current_stream().wait_stream(side_stream)
    # In the default mode, `global`, a learner on another thread of this process would break the
    # capture by allocating or by waiting for its own stream.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = run()
    return graph.replay, outputs


class Graphs:
    """One network's graphs. They read fixed addresses, so weights and inputs are copied there."""

    def __init__(self, memory: TorchMemory, function: TorchNetwork, capture: Capture) -> None:
        self._memory = memory
        self._function = function
        self._capture = capture
        self._flat = memory.empty(function.network.size)
        self._graphs: dict[tuple, tuple[Tensors, Callable[[], None], Tensors]] = {}

    def infer(self, flat: torch.Tensor, inputs: Arrays) -> Arrays | None:
        """Return the outputs, or None if these shapes have no graph and no more can be made."""
        shapes = tuple((x.shape, x.dtype) for x in inputs)
        if shapes not in self._graphs and len(self._graphs) == _MAX_GRAPHS:
            return None
        self._flat.copy_(flat)
        if shapes not in self._graphs:
            xs = to_device(self._memory, inputs)
            with torch.no_grad():
                replay, outputs = self._capture(lambda: self._function(self._flat, xs))
            self._graphs[shapes] = xs, replay, outputs
        static_inputs, replay, outputs = self._graphs[shapes]
        for tensor, x in zip(static_inputs, inputs, strict=True):
            self._memory.write(tensor.view(-1), x)
        replay()
        return to_host(self._memory, outputs)


class GraphedModel(TorchModel):
    """A torch model whose inference replays a graph where it can."""

    graphs: Graphs

    def infer(self, inputs: Arrays) -> Arrays:
        return self.graphs.infer(self.flat, inputs) or super().infer(inputs)
