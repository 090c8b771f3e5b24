"""A board, an algorithm's sizes and a way to build a binary, for the tests of FPGA kernels."""

from rollcast.accel.devices import choose_device, find_devices, load_backend
from rollcast.accel.fpga.specs import AlgoSpec, DeviceSpec
from rollcast.accel.network import Dense, Encoder, Head, Network
from rollcast.accel.opencl.runtime import OpenClRuntime

BOARD = DeviceSpec("a_board_1", 4, 0, 128)
SIZES = AlgoSpec(8, 64, 32, 2)


def network_of(inputs, heads):
    layers = ([Dense(x.units, x.activation, bias=x.bias) for x in head] for head in heads)
    return Network((Encoder((inputs,)),), tuple(Head(tuple(head)) for head in layers))


def load_binary(source, binary):
    """Build OpenCL source into the file `binary`, and return a backend that runs it."""
    name = choose_device("opencl", heavy=False)
    runtime = OpenClRuntime(next(d for d in find_devices("opencl") if d.name == name))
    binary.write_bytes(runtime.build(source).binaries[0])
    return load_backend(runtime.name, learns=False, bitstream=binary)
