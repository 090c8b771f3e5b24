"""The n-ary sum tree on the CPU, in float64."""

import numpy as np

from rollcast.accel.cpu.numba_cache import OPTIONS
from rollcast.accel.tree_shape import tree_shape
from rollcast.runtime.installation.jit import njit


class CpuSumTree:
    def __init__(self, size: int, fanout: int) -> None:
        self._fanout = fanout
        self._first_leaf, _ = tree_shape(size, fanout)
        self._nodes = np.zeros(self._first_leaf + size)

    @property
    def total(self) -> float:
        return float(self._nodes[0])

    def get(self, leaves: np.ndarray) -> np.ndarray:
        return self._nodes[self._first_leaf + leaves]

    def set(self, leaves: np.ndarray, priorities: np.ndarray) -> None:
        nodes = self._first_leaf + leaves.astype(np.int64)
        self._nodes[nodes] = priorities
        _update_ancestors(self._nodes, self._fanout, nodes)

    def find(self, sums: np.ndarray) -> np.ndarray:
        nodes = np.empty(len(sums), np.int64)
        _find_leaves(self._nodes, self._fanout, self._first_leaf, sums.astype(np.float64), nodes)
        return nodes - self._first_leaf


@njit("void(f8[::1], i8, i8[::1])", **OPTIONS)
def _update_ancestors(tree: np.ndarray, fanout: int, changed: np.ndarray) -> None:
    """Recompute each ancestor from its children, since adding differences would build up error."""
    for node in changed:
        while node:
            node = (node - 1) // fanout
            total = 0.0
            for child in range(fanout * node + 1, min(fanout * (node + 1) + 1, tree.size)):
                total += tree[child]
            tree[node] = total


@njit("void(f8[::1], i8, i8, f8[::1], i8[::1])", **OPTIONS)
def _find_leaves(
    tree: np.ndarray, fanout: int, first_leaf: int, sums: np.ndarray, found: np.ndarray
) -> None:
    for index in range(sums.size):
        node = 0
        remaining = sums[index]
        while node < first_leaf:
            first = fanout * node + 1
            node = first
            for child in range(first, min(first + fanout, tree.size)):
                # If rounding made the sum too large, this ends on the last non-zero child.
                if tree[child] > 0:
                    node = child
                    if remaining < tree[child]:
                        break
                    remaining -= tree[child]
            else:
                remaining = np.inf
        found[index] = node
