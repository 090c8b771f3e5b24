"""The backends that tests run on. `torch` is the CUDA backend's torch side, on the CPU."""

from functools import cache

import pytest
import torch
from torch_devices import DeviceBackend

from rollcast.accel.devices import choose_device, load_backend

KERNELS = "cpu", "opencl", "cuda"
MODELS = *KERNELS, "threads", "torch"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
uses_opencl = pytest.mark.subprocess  # PoCL runs a linker for each kernel that it builds
_MARKS = {"cuda": needs_gpu, "opencl": uses_opencl}


def on(*names):
    """Run a test once for each named backend, which it gets as `backend`."""
    marked = [pytest.param(name, marks=_MARKS.get(name, ())) for name in names]
    return pytest.mark.parametrize("backend", marked)


@cache
def backend_named(name, learns=True):
    if name == "torch":
        return DeviceBackend()
    if name == "threads":
        return load_backend(threads=3)
    return load_backend(choose_device(name, heavy=False), learns=learns)
