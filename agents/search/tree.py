"""The trees of a batch of searches, and how a simulation goes down and back up one.

Below the root, actions are chosen as in Gumbel MuZero (Danihelka et al., 2022). An action whose
step draws a random number has a child for each result, and is stepped again at every visit.
"""

from typing import NamedTuple, Self

import numpy as np

from rollcast.agents.common.observation import FORBIDDEN
from rollcast.runtime.installation.jit import njit

STOP = -1
"""The action of a simulation that has reached its leaf."""
ALLOWED_ABOVE = FORBIDDEN / 2
# The paper's c_visit and c_scale, which say how far values may overrule the policy.
_VISIT_OFFSET = 50
_VALUE_SCALE = 0.1


class Trees(NamedTuple):
    """Arrays with a row for each node. The roots come first, so a child is never node 0."""

    log_prior: np.ndarray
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

    @classmethod
    def zeros(cls, nodes: int, actions: int) -> Self:
        by_action = np.float32, np.int32, np.float64, np.int32
        by_node = np.float64, *[np.int64] * 4, np.float64, np.float64, bool
        return cls(
            *(np.zeros((nodes, actions), kind) for kind in by_action),
            *(np.zeros(nodes, kind) for kind in by_node),
        )


@njit(cache=True)
def _improve(trees: Trees, node: int, logits: np.ndarray) -> None:
    """Write the improved policy's logits. An untried action is taken to be of the node's worth."""
    visits = trees.visits[node]
    log_prior = trees.log_prior[node]
    tried = 1e-30
    worth = 0.0
    for action in range(len(logits)):
        if visits[action]:
            logits[action] = trees.total[node, action] / visits[action]
            tried += np.exp(log_prior[action])
            worth += np.exp(log_prior[action]) * logits[action]
    worth = (trees.value[node] + visits.sum() * worth / tried) / (visits.sum() + 1)
    low = np.inf
    high = -np.inf
    for action in range(len(logits)):
        if not visits[action]:
            logits[action] = worth
        if log_prior[action] > ALLOWED_ABOVE:
            low = min(low, logits[action])
            high = max(high, logits[action])
    scale = (_VISIT_OFFSET + visits.max()) * _VALUE_SCALE / max(high - low, 1e-8)
    for action in range(len(logits)):
        logits[action] = log_prior[action] + scale * (logits[action] - low)


@njit(cache=True)
def improved_logits(trees: Trees, roots: int) -> np.ndarray:
    logits = np.empty((roots, trees.visits.shape[1]))
    for root in range(roots):
        _improve(trees, root, logits[root])
    return logits


@njit(cache=True)
def _select(trees: Trees, node: int, scratch: np.ndarray) -> int:
    """Return the action whose visits lag furthest behind the improved policy."""
    if trees.is_last[node]:
        return STOP
    _improve(trees, node, scratch)
    largest = scratch.max()
    for action in range(len(scratch)):
        scratch[action] = np.exp(scratch[action] - largest)
    share = scratch.sum() / (1 + trees.visits[node].sum())
    for action in range(len(scratch)):
        is_allowed = trees.log_prior[node, action] > ALLOWED_ABOVE
        scratch[action] -= share * trees.visits[node, action] if is_allowed else np.inf
    return int(scratch.argmax())


@njit(cache=True)
def descend(trees: Trees, nodes: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Move each simulation down while its step's result is known. Return those that must step."""
    scratch = np.empty(trees.visits.shape[1])
    for row in range(len(nodes)):
        while actions[row] != STOP:
            child = trees.child[nodes[row], actions[row]]
            if not child or trees.chance[child]:
                break
            nodes[row] = child
            actions[row] = _select(trees, child, scratch)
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
    scratch = np.empty(trees.visits.shape[1])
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
            trees.action[child] = action
            trees.chance[child] = chance[index]
            trees.sibling[child] = trees.child[node, action]
            trees.child[node, action] = child
        nodes[row] = child
        actions[row] = STOP if is_new[index] else _select(trees, child, scratch)
    return np.flatnonzero(is_new)


@njit(cache=True)
def back_up(trees: Trees, leaves: np.ndarray, roots: int) -> None:
    for node in leaves:
        total = trees.value[node]
        while node >= roots:
            total = trees.reward[node] + trees.discount[node] * total
            trees.visits[trees.parent[node], trees.action[node]] += 1
            trees.total[trees.parent[node], trees.action[node]] += total
            node = trees.parent[node]
