"""Gumbel search with sequential halving (Danihelka et al., 2022), from a batch of roots.

A pass simulates once below each action that a root still considers. Those subtrees share no node,
so a whole pass is stepped and evaluated as one batch, even for a single root.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from rollcast.agents.search import tree
from rollcast.envserver.models.model import Outcome
from rollcast.proto.spaces import Leaves

_MOST_CONSIDERED = 16
# The paper's c_visit and c_scale, which say how far values may overrule the policy.
_VISIT_OFFSET = 50
_VALUE_SCALE = 0.1

Evaluate = Callable[[Leaves], tuple[np.ndarray, np.ndarray]]
"""Takes observations to [N, actions] probabilities, 0 only where forbidden, and [N] values."""
Step = Callable[[np.ndarray, np.ndarray], Outcome]
"""Takes states and the indexes of actions."""


class Result(NamedTuple):
    action: np.ndarray
    policy: np.ndarray
    """The probabilities of the improved policy."""
    value: np.ndarray
    """The mean return of the chosen action's simulations."""


@cache
def pass_widths(simulations: int) -> np.ndarray:
    """Return how many actions each pass simulates, by the number that are allowed at the root."""
    widths = np.zeros((_MOST_CONSIDERED + 1, simulations), np.int64)
    widths[1, :1] = 1  # for its value
    for allowed in range(2, _MOST_CONSIDERED + 1):
        width = max(2, min(allowed, simulations))
        phases = math.ceil(math.log2(width))
        passes: list[int] = []
        while sum(passes) < simulations:
            passes += [width] * max(1, simulations // (phases * width))
            width = max(2, math.ceil(width / 2))
        spent = np.minimum(np.cumsum(passes), simulations)[:simulations]
        widths[allowed, : len(spent)] = np.diff(spent, prepend=0)
    widths[2:][widths[2:] == 1] = 0  # the most visited is chosen, so a pass of one decides nothing
    return widths


def improved_logits(
    prior: np.ndarray, value: np.ndarray, visits: np.ndarray, total: np.ndarray
) -> np.ndarray:
    """Return the logits of the roots' improved policies. `value` is [B], and the rest [B, actions].

    An untried action is given a mix of the root's value and those of the actions that were tried.
    """
    mean = total / visits.clip(min=1)
    count = visits.sum(axis=1)
    tried = prior * (visits > 0)
    mixed = (value + count * (tried * mean).sum(axis=1) / (tried.sum(axis=1) + 1e-30)) / (1 + count)
    worth = np.where(visits > 0, mean, mixed[:, None])
    worth -= worth.min(axis=1, where=prior > 0, initial=np.inf, keepdims=True)
    spread = worth.max(axis=1, where=prior > 0, initial=1e-8)
    scale = (_VISIT_OFFSET + visits.max(axis=1)) * _VALUE_SCALE / spread
    return np.log(prior, where=prior > 0, out=np.full_like(worth, -np.inf)) + scale[:, None] * worth


def search(
    states: np.ndarray,
    observation: Leaves,
    step: Step,
    evaluate: Evaluate,
    simulations: int,
    gamma: float,
    noise: np.ndarray | float,
) -> Result:
    """Search from each state. With Gumbel `noise` for each action, the action is a sample."""
    roots = size = len(states)
    prior, value = evaluate(observation)
    trees = tree.Trees.zeros(roots, roots * (simulations + 1), prior.shape[1])
    trees.prior[:roots] = prior
    trees.value[:roots] = value
    stored = np.empty((len(trees.value), *states.shape[1:]), states.dtype)
    stored[:roots] = states
    visits = trees.visits[:roots]
    logits = partial(improved_logits, prior, value, visits, trees.total[:roots])

    def scores() -> np.ndarray:
        return np.where(visits == visits.max(axis=1, keepdims=True), noise + logits(), -np.inf)

    widths = pass_widths(simulations)[(prior > 0).sum(axis=1).clip(max=_MOST_CONSIDERED)].T
    widths = widths[widths.any(axis=1)]
    for width, is_halved in zip(widths, np.diff(widths, axis=0, prepend=0).any(1), strict=True):
        if is_halved:
            at, places = np.nonzero(np.arange(_MOST_CONSIDERED) < width[:, None])
            considered = np.stack([at, np.argsort(-scores(), axis=1, kind="stable")[at, places]])
        nodes, actions = considered.copy()
        leaves = []
        while (rows := tree.descend(trees, nodes, actions)).size:
            outcome = step(stored[nodes[rows]], actions[rows])
            chance = np.zeros(len(rows), np.int64) + outcome.chance
            new = tree.follow(trees, size, nodes, actions, rows, chance)
            added = slice(size, size := size + len(new))
            goes_on = np.logical_not(outcome.terminated)
            # A player's values are discounted once between its turns.
            discount = np.where(outcome.passes_turn, -math.sqrt(gamma), gamma)
            stored[added] = outcome.states[new]
            trees.reward[added] = outcome.reward[new]
            trees.discount[added] = (goes_on * discount)[new]
            trees.is_last[added] = (~goes_on | outcome.truncated)[new]
            if (new := new[goes_on[new]]).size:
                leaves.append([nodes[rows[new]], *(leaf[new] for leaf in outcome.observation)])
        if leaves:
            new, *seen = map(np.concatenate, zip(*leaves, strict=True))
            trees.prior[new], trees.value[new] = evaluate(tuple(seen))
        tree.back_up(trees, nodes)

    action = scores().argmax(axis=1)
    policy = np.exp((final := logits()) - final.max(axis=1, keepdims=True))
    chosen = np.arange(roots), action
    mean = trees.total[chosen] / visits[chosen].clip(min=1)
    return Result(action, policy / policy.sum(axis=1, keepdims=True), mean)
