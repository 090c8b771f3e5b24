"""The runtime for one OpenCL device. It has one in-order queue, and times work by its events."""

from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from rollcast.accel.backend import Device, DeviceError
from rollcast.accel.portable.runtime import Buffer, Function, Runtime

_MOST_QUEUED = 1000
"""The number of queued kernels at which the host waits, so that events take little memory."""


class OpenClRuntime(Runtime):
    def __init__(self, device: Device) -> None:
        super().__init__(device.name, "copy in", "compute", "copy out")
        self.has_doubles = "cl_khr_fp64" in device.handle.extensions
        self.device = device
        self.context = cl.Context([device.handle])
        profiled = cl.command_queue_properties.PROFILING_ENABLE
        self.queue = cl.CommandQueue(self.context, properties=profiled)
        self.pool = MemoryPool(ImmediateAllocator(self.queue))
        self._untimed: list[tuple[str, cl.Event]] = []

    def allocate(self, size: int) -> Buffer:
        try:
            return self.pool.allocate(max(1, size))
        except cl.Error:
            raise DeviceError(
                f"{self.name} ({self.device.model}) cannot hold a buffer of {size:,} bytes. Lower "
                "agent.buffer_size or agent.minibatch, or use cpu."
            ) from None

    def write(self, buffer: Buffer, array: np.ndarray, offset: int = 0) -> None:
        if array.size:
            copy = cl.enqueue_copy(self.queue, buffer, array, dst_offset=offset)
            self._record_times("copy in", copy)

    def read(self, buffer: Buffer, out: np.ndarray, offset: int = 0) -> None:
        if out.size:
            copy = cl.enqueue_copy(self.queue, out, buffer, src_offset=offset)
            self._record_times("copy out", copy)

    def function_of(self, module: Any, name: str) -> Function:
        return cl.Kernel(module, name)

    def launch(self, function: Function, groups: int, group_size: int, *arguments: Any) -> None:
        values = [np.int32(x) if isinstance(x, int) else x for x in arguments]
        self.time_as_compute(function(self.queue, (groups * group_size,), (group_size,), *values))

    def time_as_compute(self, event: cl.Event) -> None:
        self._untimed.append(("compute", event))
        if len(self._untimed) > _MOST_QUEUED:
            self._record_times(*self._untimed.pop())

    def build(self, source: str) -> cl.Program:
        try:
            return cl.Program(self.context, source).build(["-w"], cache_dir=False)
        except cl.Error as error:
            raise DeviceError(
                f"{self.name} ({self.device.model}) cannot build kernels from source. An FPGA "
                "needs layout.bitstream. PoCL needs `ld` on the PATH, and on a CPU that it calls "
                f"'generic', your system's own build (Debian: pocl-opencl-icd).\n{error}"
            ) from None

    def _record_times(self, phase: str, last: cl.Event) -> None:
        """Wait for an event, and add its time and that of earlier kernels to `times`."""
        last.wait()
        for name, event in [*self._untimed, (phase, last)]:
            self.times[name] += (event.profile.end - event.profile.start) / 1e9
        self._untimed.clear()
