"""A board, an algorithm's sizes, dense policies and a way to build a binary, for FPGA tests."""

import numpy as np
import torch
from backends import record

from rollcast.accel.devices import choose_device, find_devices, load_backend
from rollcast.accel.fpga.specs import AlgoSpec, DeviceSpec
from rollcast.accel.graph.batching import with_rows
from rollcast.accel.opencl.runtime import OpenClRuntime

BOARD = DeviceSpec("a_board_1", 4, 0, 128)
SIZES = AlgoSpec(8, 64, 32, 2)


def dense_outputs(heads, parameters, x):
    """Return the heads' outputs side by side, with the parameters laid out as an agent's are."""
    outputs = []
    for head in heads:
        y = x
        for layer in head:
            inputs = y.shape[1]
            size = (inputs + layer.bias) * layer.units
            rows = parameters[:size].view(-1, layer.units)
            parameters = parameters[size:]
            y = torch.nn.functional.linear(y, rows[:inputs].T, *rows[inputs:])
            y = y if layer.activation == "linear" else getattr(y, layer.activation)()
        outputs.append(y)
    return torch.cat(outputs, 1)


def layer_sizes(inputs, heads):
    return [
        (width + layer.bias) * layer.units
        for head in heads
        for width, layer in zip([inputs, *(x.units for x in head)], head, strict=False)
    ]


def graph_of(inputs, size, act):
    """Record `y = act(parameters, x)` for one row."""
    named = {"parameters": torch.zeros(size), "x": torch.zeros(1, inputs)}
    y = act(*named.values())
    return record(lambda: y.copy_(act(*named.values())), y=y, **named)[0]


def dense_graph(inputs, heads):
    """Return a graph that halves an observation, runs the heads, and adds 1."""
    size = sum(layer_sizes(inputs, heads))
    return graph_of(inputs, size, lambda weights, x: dense_outputs(heads, weights, x / 2) + 1)


def run_heads(backend, heads, versions, x):
    """Yield the heads' outputs for each version of the parameters, from one program."""
    program = backend.compile(with_rows(dense_graph(x.shape[1], heads), len(x), {"x", "y"}))
    y = np.zeros((len(x), sum(head[-1].units for head in heads)), "f4")
    for parameters in versions:
        program.bind({"parameters": parameters, "x": 2 * x, "y": y})
        backend.run([program])
        yield y - 1


def load_binary(source, binary):
    """Build OpenCL source into the file `binary`, and return a backend that runs it."""
    name = choose_device("opencl", heavy=False)
    runtime = OpenClRuntime(next(d for d in find_devices("opencl") if d.name == name))
    binary.write_bytes(runtime.build(source).binaries[0])
    return load_backend(runtime.name, learns=False, bitstream=binary)
