"""The runtime for one OpenCL device. It has one in-order queue, and times work by its events."""

from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from rollcast.accel.backend import Device, DeviceError
from rollcast.accel.portable.runtime import SOURCE, Buffer, Runtime

_SCALARS: dict[type, Any] = {int: np.int32, float: np.float32}


class OpenClRuntime(Runtime):
    def __init__(self, device: Device) -> None:
        super().__init__(device.name)
        self.device = device
        self.context = cl.Context([device.handle])
        profiled = cl.command_queue_properties.PROFILING_ENABLE
        self.queue = cl.CommandQueue(self.context, properties=profiled)
        self.pool = MemoryPool(ImmediateAllocator(self.queue))
        self.times = dict.fromkeys(("copy in", "compute", "copy out"), 0.0)
        self._untimed: list[tuple[str, cl.Event]] = []
        self._kernels: dict[str, cl.Kernel] = {}

    def allocate(self, count: int, dtype: Any) -> Buffer:
        return self.pool.allocate(count * np.dtype(dtype).itemsize)

    def write(self, buffer: Buffer, array: np.ndarray, offset: int = 0) -> None:
        if array.size:
            copy = cl.enqueue_copy(self.queue, buffer, array, dst_offset=offset * array.itemsize)
            self._record_times("copy in", copy)

    def read(self, buffer: Buffer, out: np.ndarray, offset: int = 0) -> None:
        if out.size:
            copy = cl.enqueue_copy(self.queue, out, buffer, src_offset=offset * out.itemsize)
            self._record_times("copy out", copy)

    def launch(
        self, kernel: str, groups: tuple[int, int], lanes: tuple[int, int], *arguments: Any
    ) -> None:
        if kernel not in self._kernels:
            self._kernels[kernel] = cl.Kernel(self._program, kernel)
            self._kernels[kernel].set_scalar_arg_dtypes([_SCALARS.get(type(x)) for x in arguments])
        size = groups[0] * lanes[0], groups[1] * lanes[1]
        self.time_as_compute(self._kernels[kernel](self.queue, size, lanes, *arguments))

    def time_as_compute(self, event: cl.Event) -> None:
        self._untimed.append(("compute", event))

    def build(self, source: str) -> cl.Program:
        try:
            return cl.Program(self.context, source).build(cache_dir=False)
        except cl.Error as error:
            raise DeviceError(
                f"{self.name} ({self.device.model}) cannot build kernels from source. An FPGA "
                "needs layout.bitstream. PoCL needs `ld` on the PATH, and on a CPU that it calls "
                f"'generic', your system's own build (Debian: pocl-opencl-icd).\n{error}"
            ) from None

    @cached_property
    def _program(self) -> cl.Program:
        return self.build(SOURCE.read_text())

    def _record_times(self, phase: str, copy: cl.Event) -> None:
        """Wait for a copy, and add its time and that of the kernels queued before it to `times`."""
        copy.wait()
        for name, event in [*self._untimed, (phase, copy)]:
            self.times[name] += (event.profile.end - event.profile.start) / 1e9
        self._untimed.clear()
