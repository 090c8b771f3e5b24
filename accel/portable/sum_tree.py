"""The n-ary sum tree on a device, in float32."""

import numpy as np

from rollcast.accel.portable.runtime import Runtime
from rollcast.accel.tree_shape import tree_shape


class PortableSumTree:
    def __init__(self, runtime: Runtime, size: int, fanout: int) -> None:
        self._run = runtime
        self._first_leaf, self._levels = tree_shape(size, fanout)
        nodes = self._first_leaf + size
        self._tree = runtime.send(np.zeros(nodes, np.float32)), nodes, fanout

    @property
    def total(self) -> float:
        return float(self._run.fetch(self._tree[0], (1,))[0])

    def get(self, leaves: np.ndarray) -> np.ndarray:
        run = self._run
        count = len(leaves)
        nodes = run.send(self._first_leaf + leaves, np.int32)
        values = run.empty(count)
        run.for_each("tree_get", count, self._tree[0], nodes, values)
        return run.fetch(values, (count,)).astype(np.float64)

    def set(self, leaves: np.ndarray, priorities: np.ndarray) -> None:
        # The last of a leaf's priorities counts, and work-items write in no order.
        leaves, last = np.unique(leaves[::-1], return_index=True)
        run = self._run
        nodes = self._run.send(self._first_leaf + leaves, np.int32)
        run.for_each(
            "tree_set", len(leaves), self._tree[0], nodes, run.send(priorities[::-1][last])
        )
        for _ in range(self._levels):
            run.for_each("tree_add_up", len(leaves), *self._tree, nodes)

    def find(self, sums: np.ndarray) -> np.ndarray:
        run = self._run
        leaves = self._run.empty(len(sums), np.int32)
        run.for_each("tree_find", len(sums), *self._tree, self._first_leaf, run.send(sums), leaves)
        return run.fetch(leaves, (len(sums),), np.int32).astype(np.int64)
