"""Acting as one CUDA graph, which is captured once for each shape and serves every version."""

from collections.abc import Callable

import torch

from rollcast.accel.backend import Arrays
from rollcast.accel.cuda.memory import TorchMemory
from rollcast.accel.cuda.torch_model import TorchModel, fetched, sent
from rollcast.accel.torch_network import Tensors, TorchNetwork

Capture = Callable[[Callable[[], Tensors]], tuple[Callable[[], None], Tensors]]

_WARM_UP = 3
_MOST_GRAPHS = 4
"""Acting has one shape. The odd batch of another is not worth a graph."""


def capture_graph(run: Callable[[], Tensors]) -> tuple[Callable[[], None], Tensors]:
    """Return what replays `run`, and the tensors that each replay writes."""
    aside = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    aside.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(aside):
        for _ in range(_WARM_UP):
            run()
    torch.cuda.current_stream().wait_stream(aside)
    with torch.cuda.graph(graph):
        outputs = run()
    return graph.replay, outputs


class Graphs:
    """A graph reads fixed addresses, so weights and inputs are copied to those."""

    def __init__(self, memory: TorchMemory, function: TorchNetwork, capture: Capture) -> None:
        self._memory = memory
        self._function = function
        self._capture = capture
        self._flat = memory.empty(function.network.size)
        self._graphs: dict[tuple, tuple[Tensors, Callable[[], None], Tensors]] = {}

    def infer(self, flat: torch.Tensor, inputs: Arrays) -> Arrays | None:
        shapes = tuple((x.shape, x.dtype) for x in inputs)
        if shapes not in self._graphs and len(self._graphs) == _MOST_GRAPHS:
            return None
        self._flat.copy_(flat)
        if shapes not in self._graphs:
            xs = sent(self._memory, inputs)
            with torch.no_grad():
                self._graphs[shapes] = xs, *self._capture(lambda: self._function(self._flat, xs))
        fixed, replay, outputs = self._graphs[shapes]
        for tensor, x in zip(fixed, inputs, strict=True):
            self._memory.write(tensor.view(-1), x)
        replay()
        return fetched(self._memory, outputs)


class GraphedModel(TorchModel):
    graphs: Graphs

    def infer(self, inputs: Arrays) -> Arrays:
        return self.graphs.infer(self.flat, inputs) or super().infer(inputs)
