"""Inference through a prebuilt binary, whose one kernel runs a whole policy on a fixed batch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyopencl as cl

from rollcast.accel.backend import Backend, DeviceError
from rollcast.accel.fpga.manifest import read_manifest, tensor_names
from rollcast.accel.graph.dense import PARAMETERS, replace_heads
from rollcast.accel.graph.ir import Graph
from rollcast.accel.opencl.runtime import OpenClRuntime


class BitstreamBackend:
    """Runs a policy's dense heads in the binary, and the rest of its graph on the `host`."""

    def __init__(self, runtime: OpenClRuntime, binary: Path, host: Backend) -> None:
        self.runtime = runtime
        self.name = runtime.name
        self.times = runtime.times
        self.binary = binary
        self.host = host
        self.manifest = manifest = read_manifest(binary)
        try:
            program = cl.Program(runtime.context, [runtime.device.handle], [binary.read_bytes()])
            self._kernel = cl.Kernel(program.build(), manifest.kernel)
        except cl.Error as error:
            raise DeviceError(
                f"{runtime.name} ({runtime.device.model}) cannot load the kernel "
                f"`{manifest.kernel}` from {binary}: {error}. Choose the device that it was built "
                "for from `rollcast devices`, or build it again."
            ) from None
        if self._kernel.num_args != len(manifest.arguments):
            raise DeviceError(
                f"The kernel in {binary} takes {self._kernel.num_args} arguments, and its manifest "
                f"lists {len(manifest.arguments)}. Use the manifest that was made with it."
            )
        self._buffers = {
            argument.name: cl.Buffer(
                runtime.context, cl.mem_flags.READ_WRITE, 4 * manifest.size_of(argument)
            )
            for argument in manifest.arguments
        }
        # This must precede any copy: it tells an FPGA's runtime each buffer's memory bank.
        self._kernel.set_args(*self._buffers.values())
        self._loaded: dict[str, np.ndarray] | None = None

    def compile(self, graph: Graph, stop: str | None = None) -> "_BitstreamProgram":
        return _BitstreamProgram(self, graph, stop)

    def run(self, programs: Sequence[Any], first: int = 0) -> None:
        self.host.run([program.on_host for program in programs], first)

    def infer(self, tensors: dict[str, np.ndarray], x: np.ndarray) -> np.ndarray:
        """Run the kernel on at most one batch of rows. Return the heads' outputs, concatenated."""
        manifest = self.manifest
        runtime = self.runtime
        if self._loaded is not tensors:
            for argument in manifest.weights:
                packed = np.concatenate([argument.arrange(tensors[x]) for x in argument.holds])
                runtime.write(self._buffers[argument.name], packed)
            self._loaded = tensors
        input_port = manifest.port("observations")
        output_port = manifest.port("outputs")
        padded = np.zeros((manifest.batch, manifest.inputs), np.float32, order=input_port.order)
        padded[: len(x)] = x
        runtime.write(self._buffers[input_port.name], padded.ravel("K"))
        runtime.time_as_compute(cl.enqueue_nd_range_kernel(runtime.queue, self._kernel, (1,), (1,)))
        y = runtime.fetch(self._buffers[output_port.name], manifest.size_of(output_port))
        return y.reshape(manifest.batch, -1, order=output_port.order)[: len(x)]

    def _refuse_learning(self, *_: Any, **__: Any) -> NoReturn:
        raise DeviceError("A bitstream only acts. Learn on another backend.")

    rows_changed = _refuse_learning
    torch_device = _refuse_learning
    sum_tree = _refuse_learning


class _BitstreamProgram:
    def __init__(self, backend: BitstreamBackend, graph: Graph, stop: str | None) -> None:
        self._backend = backend
        self._dense = backend.manifest.check_fits(graph, backend.binary, batched=True)
        self._tensors: dict[str, np.ndarray] = {}
        self.on_host = backend.host.compile(replace_heads(graph, self._dense, self._infer), stop)

    def bind(self, arrays: Mapping[str, np.ndarray], by_update: bool = False) -> None:
        self.on_host.bind(arrays, by_update)
        if PARAMETERS in arrays:
            self._tensors = {
                name: tensor
                for number, head in enumerate(self._dense.heads)
                for index, layer in enumerate(head)
                for name, tensor in zip(
                    tensor_names(number, index, layer.bias),
                    layer.tensors(arrays[PARAMETERS]),
                    strict=True,
                )
            }

    def _infer(self, x: np.ndarray, y: np.ndarray) -> None:
        batch = self._backend.manifest.batch
        for first in range(0, len(x), batch):
            y[first : first + batch] = self._backend.infer(self._tensors, x[first : first + batch])
