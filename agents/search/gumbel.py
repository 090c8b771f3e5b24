"""Gumbel search with sequential halving (Danihelka et al., 2022), from a batch of roots.

A pass simulates once below each action that a root still considers. Those subtrees share no node,
so a whole pass is stepped and evaluated as one batch, even for a single root.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from rollcast.agents.search import tree
from rollcast.envserver.models.model import Outcome
from rollcast.proto.spaces import Leaves

_MOST_CONSIDERED = 16

Evaluate = Callable[[Leaves], tuple[np.ndarray, np.ndarray]]
"""Takes observations to [N, actions] log-probabilities and [N] values."""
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
    return widths[:, widths.any(axis=0)]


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
    log_prior, value = evaluate(observation)
    trees = tree.Trees.zeros(roots * (simulations + 1), log_prior.shape[1])
    trees.log_prior[:roots] = log_prior
    trees.value[:roots] = value
    stored = np.empty((len(trees.value), *states.shape[1:]), states.dtype)
    stored[:roots] = states
    is_allowed = log_prior > tree.ALLOWED_ABOVE
    visits = trees.visits[:roots]

    def scores() -> np.ndarray:
        is_left = is_allowed & (visits == visits.max(axis=1, keepdims=True))
        return np.where(is_left, noise + tree.improved_logits(trees, roots), -np.inf)

    for width in pass_widths(simulations)[is_allowed.sum(axis=1).clip(max=_MOST_CONSIDERED)].T:
        nodes, places = np.nonzero(np.arange(_MOST_CONSIDERED) < width[:, None])
        nodes = nodes.copy()
        actions = np.argsort(-scores(), axis=1, kind="stable")[nodes, places]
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
            trees.log_prior[new], trees.value[new] = evaluate(tuple(seen))
        tree.back_up(trees, nodes, roots)

    action = scores().argmax(axis=1)
    logits = tree.improved_logits(trees, roots)
    policy = np.exp(logits - logits.max(axis=1, keepdims=True))
    chosen = np.arange(roots), action
    mean = trees.total[chosen] / visits[chosen].clip(min=1)
    return Result(action, policy / policy.sum(axis=1, keepdims=True), mean)
