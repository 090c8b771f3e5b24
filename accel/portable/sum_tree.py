"""The n-ary sum tree on a device, in float32."""

import numpy as np

from rollcast.accel.portable.runtime import Runtime
from rollcast.accel.tree_shape import tree_shape


class PortableSumTree:
    def __init__(self, runtime: Runtime, size: int, fanout: int) -> None:
        self._runtime = runtime
        self._first_leaf, self._levels = tree_shape(size, fanout)
        node_count = self._first_leaf + size
        self._nodes = runtime.send(np.zeros(node_count, np.float32))
        self._tree_arguments = self._nodes, node_count, fanout

    @property
    def total(self) -> float:
        return float(self._runtime.fetch(self._nodes, (1,))[0])

    def get(self, leaves: np.ndarray) -> np.ndarray:
        runtime = self._runtime
        count = len(leaves)
        nodes = runtime.send(self._first_leaf + leaves, np.int32)
        values = runtime.empty(count)
        runtime.for_each("tree_get", count, self._nodes, nodes, values)
        return runtime.fetch(values, (count,)).astype(np.float64)

    def set(self, leaves: np.ndarray, priorities: np.ndarray) -> None:
        # Work-items write in no fixed order, so keep only the last priority given for each leaf.
        leaves, last = np.unique(leaves[::-1], return_index=True)
        runtime = self._runtime
        nodes = runtime.send(self._first_leaf + leaves, np.int32)
        runtime.for_each(
            "tree_set", len(leaves), self._nodes, nodes, runtime.send(priorities[::-1][last])
        )
        for _ in range(self._levels):
            runtime.for_each("tree_update_parents", len(leaves), *self._tree_arguments, nodes)

    def find(self, sums: np.ndarray) -> np.ndarray:
        runtime = self._runtime
        leaves = runtime.empty(len(sums), np.int32)
        runtime.for_each(
            "tree_find",
            len(sums),
            *self._tree_arguments,
            self._first_leaf,
            runtime.send(sums),
            leaves,
        )
        return runtime.fetch(leaves, (len(sums),), np.int32).astype(np.int64)
