"""Keeps steps from one rollout to the next, until their returns are known."""

import numpy as np

from rollcast.agents.common.interface import NamedArrays
from rollcast.agents.common.returns import discounted_sums
from rollcast.agents.common.rollout import Rollout

_NEGLIGIBLE = 1e-6
"""A return is complete once later rewards would count for less than this."""


class ReturnAccumulator:
    """Holds one group's steps, and adds later rewards to their returns.

    Each step has its `return` so far, and the `discount` on the rewards that are still to come.
    """

    def __init__(self, gamma: float, reward_ends_return: bool) -> None:
        self._gamma = gamma
        self._reward_ends_return = reward_ends_return
        self._parts: list[NamedArrays] = []

    def add(self, rollout: Rollout, steps: NamedArrays) -> None:
        """Add the group's next rollout. `steps` are [T * B, ...] arrays to keep, time first."""
        stops = rollout.ended | (self._reward_ends_return & (rollout.reward != 0))
        decay = np.where(stops, 0, self._gamma)
        returns = discounted_sums(rollout.reward.astype(np.float64), decay)
        discount = np.cumprod(decay[::-1], axis=0)[::-1]
        for part in self._parts:
            env = part["env"]
            waiting = part["discount"] >= _NEGLIGIBLE
            part["lost"] |= waiting & (rollout.age[0, env] == 0)  # a fault cut its episode short
            part["return"] += waiting * part["discount"] * returns[0, env]
            part["discount"] *= discount[0, env]
        env = np.indices(returns.shape)[1].ravel()
        progress = {"return": returns.ravel(), "discount": discount.ravel(), "env": env}
        self._parts.append(steps | progress | {"lost": np.zeros(len(env), bool)})

    def take_finished(self) -> NamedArrays:
        """Remove and return the steps whose returns are complete. Drop those that a fault cut."""
        steps = {name: np.concatenate([p[name] for p in self._parts]) for name in self._parts[0]}
        finished = steps["discount"] < _NEGLIGIBLE
        kept = ~steps["lost"]
        self._parts = [{name: array[kept & ~finished] for name, array in steps.items()}]
        return {name: array[kept & finished] for name, array in steps.items()}
