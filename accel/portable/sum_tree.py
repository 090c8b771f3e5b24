"""The n-ary sum tree on a device, in float32."""

import numpy as np

from rollcast.accel.portable.runtime import Runtime, read_source
from rollcast.accel.tree_shape import tree_shape


class PortableSumTree:
    def __init__(self, runtime: Runtime, size: int, fanout: int) -> None:
        self._runtime = runtime
        source = read_source("sum_tree.cl")
        names = "get", "set", "parents", "find"
        self._kernels = {name: runtime.function(source, f"tree_{name}") for name in names}
        self._first_leaf, self._levels = tree_shape(size, fanout)
        node_count = self._first_leaf + size
        self._nodes = runtime.send(np.zeros(node_count, np.float32))
        self._tree_arguments = self._nodes, node_count, fanout

    @property
    def total(self) -> float:
        return float(self._runtime.fetch(self._nodes, 1)[0])

    def get(self, leaves: np.ndarray) -> np.ndarray:
        runtime = self._runtime
        count = len(leaves)
        nodes = runtime.send(self._first_leaf + leaves, np.int32)
        values = runtime.allocate(4 * count)
        runtime.for_each(self._kernels["get"], count, self._nodes, nodes, values)
        return runtime.fetch(values, count).astype(np.float64)

    def set(self, leaves: np.ndarray, priorities: np.ndarray) -> None:
        # Work-items write in no fixed order, so keep only the last priority given for each leaf.
        leaves, last = np.unique(leaves[::-1], return_index=True)
        runtime = self._runtime
        nodes = runtime.send(self._first_leaf + leaves, np.int32)
        values = runtime.send(priorities[::-1][last])
        runtime.for_each(self._kernels["set"], len(leaves), self._nodes, nodes, values)
        for _ in range(self._levels):
            runtime.for_each(self._kernels["parents"], len(leaves), *self._tree_arguments, nodes)

    def find(self, sums: np.ndarray) -> np.ndarray:
        runtime = self._runtime
        leaves = runtime.allocate(4 * len(sums))
        arguments = *self._tree_arguments, self._first_leaf, runtime.send(sums), leaves
        runtime.for_each(self._kernels["find"], len(sums), *arguments)
        return runtime.fetch(leaves, len(sums), np.int32).astype(np.int64)
