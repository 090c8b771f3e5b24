"""Records torch code, compiles it for the CPU, and holds the program to eager torch."""

from functools import cache

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from rollcast.accel.cpu.backend import CpuBackend
from rollcast.accel.graph.recorder import Recorder


@cache
def backend(threads):
    return CpuBackend(threads)


def record(work, named=None, device="cpu"):
    recorder = Recorder(named or {}, torch.device(device))
    with recorder.recording():
        work()
    return recorder


def run(graph, arrays, threads=1, updates=1):
    """Run a graph on tensors or arrays, with every thread offered each phase however small."""
    program = backend(threads).compile(graph)
    program.work = 10**8
    program.bind({name: np.asarray(array) for name, array in arrays.items()})
    backend(threads).run([program] * updates)
    return program


def results_of(function, inputs, order):
    """Return the outputs, and then this many orders of gradients of a weighted sum of them."""
    outputs = results = tree_leaves(function(*inputs))
    leaves = [x for x in inputs if x.requires_grad]
    for level in range(order, 0, -1):
        terms = [x for x in outputs if x.requires_grad]
        if not terms:
            break
        loss = sum((x * (torch.arange(x.numel()) % 5 - 1.5).view(x.shape)).sum() for x in terms)
        outputs = torch.autograd.grad(loss, leaves, create_graph=level > 1, materialize_grads=True)
        results = [*results, *outputs]
    return results


def record_into(function, inputs, order=0):
    """Return the recorder of `results_of`, and the tensors that it copies them to."""
    first = [x.detach().clone() for x in inputs]
    found = [torch.zeros(x.shape, dtype=x.dtype) for x in results_of(function, inputs, order)]
    _fill(inputs, first)
    return record(lambda: _fill(found, results_of(function, inputs, order))), found


def assert_compiles(function, inputs, order=1, threads=(1,), tolerance=2e-5):
    """Compare results, gradients and changed inputs, on other values than those recorded."""
    values = [x.detach().clone() for x in inputs]
    expected = [x.detach().clone() for x in (*results_of(function, inputs, order), *inputs)]
    _fill(inputs, [x.flatten().roll(1).view(x.shape) for x in values])
    recorder, found = record_into(function, inputs, order)
    assert recorder.obstacle is None, recorder.obstacle
    runs = []
    for count in threads:
        _fill(inputs, values)
        _fill(found, [torch.ones_like(x) for x in found])
        program = run(recorder.graph(), recorder.arrays, count)
        runs.append([x.detach().numpy().tobytes() for x in (*found, *inputs)])
        for ours, theirs in zip((*found, *inputs), expected, strict=True):
            assert_close(ours.detach(), theirs, tolerance)
    assert runs == runs[:1] * len(threads), "The number of threads changed some bits"
    return program


def assert_close(found, expected, tolerance=2e-5):
    """Allow floats an error in proportion to the typical element, since sums cancel."""
    tolerance *= expected.is_floating_point()
    typical = expected.double().nan_to_num(0, 0, 0).abs().clamp(max=1e3).mean().nan_to_num()
    atol = tolerance * (0.1 + float(typical))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=atol, equal_nan=True)


def with_parameters(module, function=None):
    """Return a function and its further inputs, so that the module's own tensors are compared."""
    own = [*module.parameters(), *module.buffers()]

    def call(*inputs):
        given = inputs[: len(inputs) - len(own)]
        return function(module, *given) if function else module(*given)

    return call, own


def _fill(tensors, values):
    with torch.no_grad():
        for tensor, value in zip(tensors, values, strict=True):
            tensor.copy_(value)
