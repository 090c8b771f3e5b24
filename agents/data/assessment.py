"""Policy checkpoints (Fujimoto et al., 2023): keeps the policy whose worst episode was the best.

The actors play one policy until it has passed or failed, and then the learner's latest. The paper
pauses learning meanwhile, and catches up after. Here it goes on, so that it overlaps with acting.
"""

from collections.abc import Callable, Sequence

import numpy as np

from rollcast.agents.common.interface import NamedArrays, Rank, copy_arrays
from rollcast.agents.common.returns import running_returns
from rollcast.agents.common.rollout import Rollout
from rollcast.proto.codec import prefixed, unprefixed

_OWN_SHARE = 0.9
"""The share of an episode that a policy, which arrives late, must play to be judged by it."""
_LONGEST_EPISODE = 10_000
"""The length at which an episode is judged in pieces, since it may never end."""
_EASING = 0.1
"""The fraction by which the return to beat is lowered when assessments change in length."""


def kept_in(state: NamedArrays) -> NamedArrays:
    """Return the weights of the policy that a learner's state has kept, if any."""
    has_one = "assessment.best" in state and np.isfinite(state["assessment.best"]).all()
    return unprefixed("assessment.kept", state) if has_one else {}


class Assessment:
    """Keeps the best policy so far, judged by all ranks' episodes. Every rank holds the same."""

    def __init__(self, latest: Callable[[], NamedArrays], rank: Rank, unroll: int) -> None:
        self._latest = latest
        self._rank = rank
        self._late_steps = rank.lag * unroll
        self._held = latest()
        self._kept = latest()
        self._best = np.full(1, -np.inf)
        """The worst return of the kept policy."""
        self._wanted = np.zeros(1, np.int64)
        """The episodes that the held policy must play, or 0 if none is held."""
        self._returns = np.zeros(rank.envs)
        self._episodes = np.zeros(rank.envs, np.int64)
        self._worst = np.full(1, np.inf)
        self._played = np.zeros(1, np.int64)
        """The steps that each environment has taken with the held policy."""

    def acting_weights(self) -> NamedArrays:
        return {k: x.copy() for k, x in self._held.items()} if self._wanted else self._latest()

    def add(self, rollouts: Sequence[Rollout]) -> None:
        """Note the episodes that end in this rank's part of a round."""
        unroll = len(rollouts[0].reward)
        played = self._played + np.arange(1, unroll + 1)[:, None]
        for rollout in rollouts:
            columns = self._rank.columns(rollout)
            length = rollout.age[:-1] % _LONGEST_EPISODE + 1
            returns = running_returns(rollout.reward, length == 1, self._returns[columns], 1.0)
            self._returns[columns] = returns[-1]
            counts = (rollout.ended | (length == _LONGEST_EPISODE)) & (
                played >= _OWN_SHARE * length
            )
            self._episodes[columns] += counts.sum(0)
            self._worst[0] = returns[counts].min(initial=self._worst[0])
        self._played += unroll

    def judge(self, wanted: int) -> dict[str, float]:
        """If the held policy has passed or failed, hold the latest for `wanted` episodes.

        Return metrics. Several environments cannot stop at one episode, and would play a stale
        policy for several. So they then follow the learner.
        """
        if wanted == 1 and self._rank.envs * self._rank.collective.size > 1:
            wanted = 0
        if not (wanted and self._wanted):
            self._best[0] = -np.inf
            self._hold_latest(wanted)
            return {}
        own = np.array([*self._worst, self._episodes.sum(), self._episodes.min()])
        worst, episodes, fewest = self._rank.collective.gather(own).T
        if worst.min() < self._best:
            self._hold_latest(wanted)
        elif episodes.sum() >= self._wanted and fewest.min():  # short episodes end first
            self._best[0] = worst.min()
            copy_arrays(self._held, into=self._kept)
            self._hold_latest(wanted)
        return {"train/kept_return": self._best[0]} if np.isfinite(self._best) else {}

    def restart(self) -> None:
        """Forget the episodes so far, as the held policy is only now on its way to the actors."""
        self._episodes[:] = 0
        self._worst[0] = np.inf
        self._played[0] = -self._late_steps

    def state(self) -> NamedArrays:
        """Return the live arrays that every rank shares."""
        policies = prefixed("held", self._held) | prefixed("kept", self._kept)
        return prefixed("assessment", policies | {"best": self._best, "wanted": self._wanted})

    def unfinished(self) -> NamedArrays:
        """Return this rank's own live arrays."""
        own = {"returns": self._returns, "episodes": self._episodes, "worst": self._worst}
        return prefixed("assessment", own | {"played": self._played})

    def _hold_latest(self, wanted: int) -> None:
        if wanted != self._wanted:
            self._best -= _EASING * abs(self._best)
        self._wanted[0] = wanted
        if wanted:
            copy_arrays(self._latest(), into=self._held)
        self.restart()
