"""Keeps steps from one rollout to the next, until their returns are known."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.agents.common.interface import Collective, NamedArrays
from rollcast.agents.common.returns import discounted_sums
from rollcast.agents.common.rollout import Rollout
from rollcast.proto.codec import numbered, prefixed, unprefixed

_NEGLIGIBLE = 1e-6
"""The discount on later rewards below which a return counts as complete."""
_MAX_STEPS_BETWEEN_UPDATES = 250_000
"""The most steps between updates, over all ranks, even if no episode has ended."""


class ReturnAccumulator:
    """Holds one group's steps, and adds later rewards to their returns.

    Each step has its `return` so far, and the `discount` on the rewards that are still to come.
    """

    def __init__(self, steps: NamedArrays | None = None) -> None:
        self._parts = [steps] if steps else []

    def steps(self) -> NamedArrays:
        return {name: np.concatenate([p[name] for p in self._parts]) for name in self._parts[0]}

    def add(
        self, rollout: Rollout, steps: NamedArrays, gamma: float, reward_ends_return: bool
    ) -> None:
        """Add the group's next rollout. `steps` are [T * B, ...] arrays to keep, time first."""
        stops = rollout.ended | (reward_ends_return & (rollout.reward != 0))
        decay = np.where(stops, 0, gamma)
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
        steps = self.steps()
        finished = steps["discount"] < _NEGLIGIBLE
        kept = ~steps["lost"]
        self._parts = [{name: array[kept & ~finished] for name, array in steps.items()}]
        return {name: array[kept & finished] for name, array in steps.items()}


class EpisodeBuffer:
    """Holds a rank's steps, and gives out the finished ones when all ranks are due an update."""

    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        self._accumulators: defaultdict[int, ReturnAccumulator] = defaultdict(ReturnAccumulator)
        self._episodes = 0
        self.updated_at = 0

    def add(self, rollout: Rollout, steps: NamedArrays, config: Any) -> None:
        """Keep a rollout's observations, as `observation.N`, and these [T * B, ...] arrays."""
        leaves = [leaf[: rollout.reward.size] for leaf in rollout.observations()]
        kept = steps | numbered("observation", leaves)
        self._accumulators[rollout.group].add(
            rollout, kept, config.gamma, config.reward_ends_return
        )

    def take(self, rollouts: Sequence[Rollout], steps: int, config: Any) -> NamedArrays | None:
        """Count the episodes that ended in this round. If an update is due, return its steps."""
        ended = sum(np.count_nonzero(rollout.ended) for rollout in rollouts)
        self._episodes += int(self._collective.gather(np.array([ended])).sum())
        overdue = steps - self.updated_at >= _MAX_STEPS_BETWEEN_UPDATES
        if not overdue and self._episodes < config.episodes_per_update:
            return None
        self._episodes = 0
        self.updated_at = steps
        parts = [accumulator.take_finished() for accumulator in self._accumulators.values()]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def unfinished(self) -> NamedArrays:
        saved = {"counts": np.array([self._episodes, self.updated_at, *self._accumulators])}
        for group, accumulator in self._accumulators.items():
            saved |= prefixed(str(group), accumulator.steps())
        return prefixed("episodes", saved)

    def restore_unfinished(self, unfinished: NamedArrays) -> None:
        saved = unprefixed("episodes", unfinished)
        self._episodes, self.updated_at, *groups = saved["counts"].tolist()
        for group in groups:
            self._accumulators[group] = ReturnAccumulator(unprefixed(str(group), saved))
