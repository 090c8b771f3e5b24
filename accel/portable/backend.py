"""The backend that runs graphs as emitted C, on an OpenCL or a CUDA runtime."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rollcast.accel.backend import SumTree
from rollcast.accel.graph.ir import Graph
from rollcast.accel.portable.mirror import Binding, Mirror
from rollcast.accel.portable.program import PortableProgram
from rollcast.accel.portable.runtime import Runtime
from rollcast.accel.portable.sum_tree import PortableSumTree

if TYPE_CHECKING:
    from rollcast.accel.pytorch.device import TorchDevice


class PortableBackend:
    def __init__(self, runtime: Runtime, learns: bool) -> None:
        """Wrap a runtime. Unless it `learns`, a read-only array is copied once for each `bind`."""
        self.runtime = runtime
        self.name = runtime.name
        self.times = runtime.times
        self._learns = learns
        self._mirror = Mirror(runtime)
        self._rings: dict[int, Binding] = {}

    def compile(self, graph: Graph, stop: str | None = None) -> PortableProgram:
        return PortableProgram(self.runtime, graph, stop, self._learns)

    def run(self, programs: Sequence[Any], first: int = 0) -> None:
        distinct: list[PortableProgram] = list(dict.fromkeys(programs))
        bindings = [binding for program in distinct for binding in program.bindings.values()]
        mirror = self._mirror if self._learns or self._rings else distinct[0].mirror
        mirror.copy_in([*self._rings.values(), *bindings])
        for program in distinct:
            program.point_to(mirror)
        for update, program in enumerate(programs, first):
            if flag := program.bindings.get(program.stop):
                mirror.copy_out([flag])
                if flag.array.any():
                    break
            program.run(update)
        mirror.copy_out([binding for binding in bindings if binding.is_written])
        for fault in filter(None, [program.take_fault() for program in distinct]):
            raise fault

    def rows_changed(self, array: np.ndarray, rows: np.ndarray) -> None:
        ring = Binding(array, is_constant=True, changed_rows=np.zeros(len(array), bool))
        changed_rows = self._rings.setdefault(array.ctypes.data, ring).changed_rows
        assert changed_rows is not None
        changed_rows[rows] = True

    def torch_device(self) -> "TorchDevice":
        """Return the CPU, where torch records the code that this backend then runs."""
        from rollcast.accel.pytorch.device import TorchDevice  # it loads torch

        return TorchDevice()

    def sum_tree(self, size: int, fanout: int) -> SumTree:
        return PortableSumTree(self.runtime, size, fanout)
