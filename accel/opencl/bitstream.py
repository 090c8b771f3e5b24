"""Inference through a prebuilt binary, whose one kernel runs a whole policy on a fixed batch."""

from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyopencl as cl

from rollcast.accel.backend import Arrays, DeviceError, Model
from rollcast.accel.fpga.manifest import Argument, Manifest, read_manifest
from rollcast.accel.network import Network, with_constants
from rollcast.accel.opencl.runtime import OpenClRuntime


class BitstreamBackend:
    """A backend with a buffer for each kernel argument. It holds one model's weights at a time."""

    def __init__(self, runtime: OpenClRuntime, binary: Path) -> None:
        self.runtime = runtime
        self.times = runtime.times
        self._binary = binary
        manifest = read_manifest(binary)
        self.manifest = manifest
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
        self._loaded: _BitstreamModel | None = None

    def model(self, network: Network, parameters: np.ndarray) -> Model:
        network.check(parameters)
        self.manifest.check_fits(network, self._binary)
        return _BitstreamModel(self, network, parameters)

    def push(self, *arrays: np.ndarray) -> None:
        self._loaded = None

    def pull(self, *arrays: np.ndarray) -> None:
        """Do nothing, because the kernel never changes a weight."""

    def run(self, model: "_BitstreamModel", x: np.ndarray) -> np.ndarray:
        """Run the kernel on at most one batch of rows. Return the heads' outputs, concatenated."""
        manifest = self.manifest
        runtime = self.runtime
        if self._loaded is not model:
            for argument in manifest.weights:
                runtime.write(self._buffers[argument.name], model.pack(argument))
            self._loaded = model
        input_port = manifest.port("observations")
        output_port = manifest.port("outputs")
        padded = np.zeros((manifest.batch, manifest.inputs), np.float32, order=input_port.order)
        padded[: len(x)] = x
        runtime.write(self._buffers[input_port.name], padded.ravel("K"))
        runtime.time_as_compute(cl.enqueue_nd_range_kernel(runtime.queue, self._kernel, (1,), (1,)))
        y = runtime.fetch(self._buffers[output_port.name], (manifest.size_of(output_port),))
        return y.reshape(manifest.batch, -1, order=output_port.order)[: len(x)]

    def _refuse_learning(self, *_: Any, **__: Any) -> NoReturn:
        raise DeviceError("A bitstream only acts. Learn on another backend.")

    learns_in_torch = False
    torch_device = _refuse_learning
    optimizer = _refuse_learning
    sum_tree = _refuse_learning
    soft_update = _refuse_learning


class _BitstreamModel:
    def __init__(self, backend: BitstreamBackend, network: Network, parameters: np.ndarray) -> None:
        self._backend = backend
        self._network = network
        self._parameters = parameters
        self._manifest: Manifest = backend.manifest
        self._edges = np.cumsum([head.layers[-1].units for head in network.heads])[:-1]
        self.forward = backend._refuse_learning
        self.backward = backend._refuse_learning

    def pack(self, argument: Argument) -> np.ndarray:
        """Return the weights that one kernel argument holds, in the manifest's layout."""
        named = {
            t.name: self._parameters[t.start : t.stop].reshape(t.shape)
            for t in self._network.tensors
        }
        return np.concatenate([argument.arrange(named[name]) for name in argument.holds])

    def infer(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        batch = self._manifest.batch
        parts = [
            self._backend.run(self, x[first : first + batch]) for first in range(0, len(x), batch)
        ]
        outputs = np.split(np.concatenate(parts), self._edges, axis=1)
        for number, head in enumerate(self._network.heads):
            if head.constants:
                values = self._parameters[self._network.span(f"head.{number}.constants")]
                outputs[number] = with_constants(outputs[number], values)
        return outputs
