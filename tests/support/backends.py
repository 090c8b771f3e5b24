"""The backends that tests run on, and a way to record torch code for them."""

from functools import cache

import pytest
import torch

from rollcast.accel.devices import choose_device, load_backend
from rollcast.accel.graph.recorder import Recorder

KERNELS = "cpu", "opencl", "cuda"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
uses_opencl = pytest.mark.subprocess  # PoCL runs a linker for each kernel that it builds
_MARKS = {"cuda": needs_gpu, "opencl": uses_opencl}


def on(*names):
    """Run a test once for each named backend, which it gets as `backend`."""
    marked = [pytest.param(name, marks=_MARKS.get(name, ())) for name in names]
    return pytest.mark.parametrize("backend", marked)


@cache
def backend_named(name, learns=True):
    return load_backend(choose_device(name, heavy=False), learns=learns)


def record(work, **named):
    """Return the graph of `work()`, its arrays as they were, and what torch wrote to them."""
    recorder = Recorder(named, torch.device("cpu"))
    with recorder.recording():
        work()
    assert not recorder.obstacle, recorder.obstacle
    written = {name: recorder.arrays[name].numpy().copy() for name in recorder.before}
    recorder.undo()
    return recorder.graph(), {name: x.numpy() for name, x in recorder.arrays.items()}, written
