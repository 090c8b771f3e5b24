"""Stand-ins for a GPU, so that the code that would run on one is tested without one."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollcast.accel.cpu.sum_tree import CpuSumTree
from rollcast.accel.devices import load_backend
from rollcast.accel.pytorch.device import TorchDevice, as_tensor


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.calls.append((func, args, kwargs or {}, result))
        return result


class ReplayingCapturer:
    """Behaves as a CUDA graph does: it repeats one call's operations, on the same memory.

    No Python of the work runs again, so anything that a real graph would freeze is frozen here.
    """

    def __init__(self):
        self.captures = 0
        self.replays = 0

    def warm_up(self, work):
        work()

    def capture(self, work):
        with Recorder() as recorder:
            work()
        self.captures += 1
        pending = [recorder.calls]  # recording has already done the work of the first replay

        def replay():
            self.replays += 1
            if pending:
                pending.clear()
                return
            with torch.no_grad():
                for func, args, kwargs, old in recorder.calls:
                    if (
                        func.is_view and "aten::to" not in func.name()
                    ) or func.name() == "aten::_unsafe_view":
                        continue
                    new = func(*args, **kwargs)
                    for kept, fresh in zip(tree_leaves(old), tree_leaves(new), strict=True):
                        if isinstance(kept, torch.Tensor) and kept.data_ptr() != fresh.data_ptr():
                            kept.data.copy_(fresh)

        return replay


class SeparateDevice(TorchDevice):
    """A device with memory of its own, which counts what comes back from it.

    On `cpu` it gives real numbers, with emulated graphs. On `meta`, reading any value raises.
    """

    is_host = False

    def __init__(self, name, memory):
        super().__init__(name, capturer=ReplayingCapturer() if name == "cpu" else None)
        self.memory = memory
        self.downloads = 0

    def upload(self, array):
        return as_tensor(array).to(self.device, copy=True)

    def download(self, tensor):
        self.downloads += 1
        if tensor.is_meta:
            return torch.zeros(tensor.shape, dtype=tensor.dtype).numpy()
        return np.array(super().download(tensor))

    def free_memory(self):
        return self.memory

    def identity(self):
        return f"device {id(self)} {np.random.default_rng().integers(2**62)}"

    def process_group(self, store, rank, size, timeout):
        """Gloo has NCCL's interface."""
        gloo = torch.distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = timeout
        return gloo(store, rank, size, options)


class DeviceBackend:
    """Does what the CUDA backend does in torch, on a `SeparateDevice`."""

    name = "cuda"

    def __init__(self, kind="cpu", memory=10**9):
        self.kind = kind
        self.memory = memory
        self.times = {}
        self.compile = load_backend().compile

    def run(self, programs):
        load_backend().run(programs)

    def torch_device(self):
        self.device = SeparateDevice(self.kind, self.memory)
        return self.device

    def rows_changed(self, array, rows):
        pass

    def sum_tree(self, size, fanout):
        return CpuSumTree(size, fanout)
