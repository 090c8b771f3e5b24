"""The trees of a batch of searches, and how a simulation goes down and back up one.

Below the root, actions are chosen by PUCT, which in time tries every line. An action whose step
draws a random number has a child for each result, and is stepped again at every visit.
"""

from typing import NamedTuple, Self

import numpy as np

from rollcast.runtime.installation.jit import njit

STOP = -1
"""The action of a simulation that has reached its leaf."""
_EXPLORATION = 1.25


class Trees(NamedTuple):
    """Arrays with a row for each node. The roots come first, so a child is never node 0."""

    prior: np.ndarray
    """It is 0 only for an action that is forbidden."""
    visits: np.ndarray
    total: np.ndarray
    """The sum of each action's returns, for the player who takes it."""
    child: np.ndarray
    """Each action's latest child, or 0."""
    value: np.ndarray
    parent: np.ndarray
    action: np.ndarray
    sibling: np.ndarray
    """The previous child of the same action, or 0."""
    chance: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    """What the node's value is worth to its parent. It is negative if the turn has passed."""
    is_last: np.ndarray
    root: np.ndarray
    bounds: np.ndarray
    """For each root, the lowest and the highest mean return that its tree has had."""

    @classmethod
    def zeros(cls, roots: int, nodes: int, actions: int) -> Self:
        by_action = np.float32, np.int32, np.float64, np.int32
        by_node = np.float64, *[np.int64] * 4, np.float64, np.float64, bool
        arrays: list[np.ndarray] = [np.zeros((nodes, actions), kind) for kind in by_action]
        arrays += [np.zeros(nodes, kind) for kind in by_node]
        return cls._make([*arrays, np.arange(nodes), np.full((roots, 2), [np.inf, -np.inf])])


@njit(cache=True)
def _select(trees: Trees, node: int) -> int:
    """Return the action to simulate. An untried one is given the mean worth of the node."""
    if trees.is_last[node]:
        return STOP
    visits = trees.visits[node]
    count = 1 + visits.sum()
    worth = (trees.value[node] + trees.total[node].sum()) / count
    low, high = trees.bounds[trees.root[node]]
    bonus = _EXPLORATION * np.sqrt(count) * max(high - low, 1e-8)
    best = STOP
    best_score = -np.inf
    for action in range(len(visits)):
        prior = trees.prior[node, action]
        if prior > 0:
            mean = trees.total[node, action] / visits[action] if visits[action] else worth
            score = mean + bonus * prior / (1 + visits[action])
            if score > best_score:
                best = action
                best_score = score
    return best


@njit(cache=True)
def descend(trees: Trees, nodes: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Move each simulation down while its step's result is known. Return those that must step."""
    for row in range(len(nodes)):
        while actions[row] != STOP:
            child = trees.child[nodes[row], actions[row]]
            if not child or trees.chance[child]:
                break
            nodes[row] = child
            actions[row] = _select(trees, child)
    return np.flatnonzero(actions != STOP)


@njit(cache=True)
def follow(
    trees: Trees,
    size: int,
    nodes: np.ndarray,
    actions: np.ndarray,
    rows: np.ndarray,
    chance: np.ndarray,
) -> np.ndarray:
    """Move these simulations to their steps' results, and return which of those are new.

    New nodes are numbered from `size`, and a simulation stops at one.
    """
    is_new = np.zeros(len(rows), np.bool_)
    for index, row in enumerate(rows):
        node = nodes[row]
        action = actions[row]
        child = trees.child[node, action]
        while child and trees.chance[child] != chance[index]:
            child = trees.sibling[child]
        if not child:
            is_new[index] = True
            child = size
            size += 1
            trees.parent[child] = node
            trees.root[child] = trees.root[node]
            trees.action[child] = action
            trees.chance[child] = chance[index]
            trees.sibling[child] = trees.child[node, action]
            trees.child[node, action] = child
        nodes[row] = child
        actions[row] = STOP if is_new[index] else _select(trees, child)
    return np.flatnonzero(is_new)


@njit(cache=True)
def back_up(trees: Trees, leaves: np.ndarray) -> None:
    for node in leaves:
        root = trees.root[node]
        total = trees.value[node]
        while node != root:
            total = trees.reward[node] + trees.discount[node] * total
            edge = trees.parent[node], trees.action[node]
            trees.visits[edge] += 1
            trees.total[edge] += total
            mean = trees.total[edge] / trees.visits[edge]
            trees.bounds[root] = min(trees.bounds[root, 0], mean), max(trees.bounds[root, 1], mean)
            node = trees.parent[node]
