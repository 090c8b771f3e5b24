"""The backends that tests run on. `torch` and `graphs` are the CUDA backend's logic, on the CPU."""

from functools import cache

import pytest
import torch

from rollcast.accel.cuda.backend import TorchModels
from rollcast.accel.cuda.memory import TorchMemory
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


def fake_capture(run):
    """Stand in for `capture_graph`: each replay writes the same tensors."""
    outputs = run()

    def replay():
        for output, fresh in zip(outputs, run(), strict=True):
            output.copy_(fresh)

    return replay, outputs


@cache
def backend_named(name, learns=True):
    if name in ("torch", "graphs"):
        memory = TorchMemory("cpu")
        models = TorchModels(memory, fake_capture if name == "graphs" else None)
        models.push = memory.push
        return models
    if name == "threads":
        return load_backend(threads=3)
    return load_backend(choose_device(name, heavy=False), learns=learns)
