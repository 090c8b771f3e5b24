"""Decides which rollouts may be collected, by which policy version, and which make up a round.

A credit is permission to collect one rollout. A round has as many rollouts as the rank has groups,
and learning from it makes the next policy version. A credit is issued only if its rollout can be
learned from within `lag` versions, so no queue can grow.

There are two modes:

- In lockstep, round k is every group's rollout k, collected with version max(0, k - lag).
- Running free, groups act with the latest version, and a round is the oldest rollouts that have
  arrived. The learner waits for a slow group only if its rollout would otherwise exceed `lag`.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from rollcast.actors.messages import Carry, Credit, RolloutResult


@dataclass
class _GroupState:
    epoch: int
    index: int = 0
    """The number of the rollout that is being collected, or else of the next one."""
    carry: Carry | None = None
    outstanding: Credit | None = None
    """The credit that an actor holds. A group has at most one at a time."""


class Ledger:
    """Issues credits for a rank's groups, and gathers the rollouts that come back into rounds."""

    def __init__(self, groups: Iterable[int], lag: int, free: bool = False, epoch: int = 0) -> None:
        self.groups = list(groups)
        self.lag = lag
        self.free = free
        self._states = {group: _GroupState(epoch) for group in self.groups}
        self._delivered: list[tuple[Credit, RolloutResult]] = []
        self._rounds = 0

    @property
    def ready(self) -> bool:
        """Whether a whole round can be taken."""
        return len(self._next_round()) == len(self._states)

    @property
    def oldest_version(self) -> int:
        """The oldest policy version that a future credit can name."""
        return max(0, self._rounds - max(1, self.lag))

    def issue(self, group: int, latest_version: int) -> Credit | None:
        """Return a credit for the group's next rollout, or None if it has one or must wait."""
        state = self._states[group]
        if state.outstanding:
            return None
        version = self._version_for(state, latest_version)
        if version is None:
            return None
        state.outstanding = Credit(group, state.epoch, state.index, version, state.carry)
        return state.outstanding

    def deliver(self, result: RolloutResult) -> None:
        """Accept a collected rollout. One from an earlier epoch is ignored."""
        state = self._states[result.group]
        if state.outstanding and result.epoch == state.epoch:
            self._delivered.append((state.outstanding, result))
            state.index += 1
            state.carry = result.carry
            state.outstanding = None

    def fault(self, group: int) -> None:
        """Start a new epoch: the group is reset, and the same rollout is collected again."""
        state = self._states[group]
        state.epoch += 1
        state.carry = None
        state.outstanding = None

    def take(self) -> list[RolloutResult]:
        """Remove and return the next round, in group order."""
        taken = {(credit.group, credit.index): result for credit, result in self._next_round()}
        self._delivered = [
            (credit, result)
            for credit, result in self._delivered
            if (credit.group, credit.index) not in taken
        ]
        self._rounds += 1
        return [taken[key] for key in sorted(taken)]

    def _version_for(self, state: _GroupState, latest: int) -> int | None:
        """Return the policy version for a group's next rollout, or None if it must wait."""
        if self.free:
            learned_in_round = self._rounds + len(self._pending()) // len(self._states)
            return latest if learned_in_round - latest <= self.lag else None
        version = max(0, state.index - self.lag)
        return version if version <= latest else None

    def _next_round(self) -> list[tuple[Credit, RolloutResult]]:
        """Return the next round's rollouts. The list is short if the round is not ready."""
        if not self.free:
            return [pair for pair in self._delivered if pair[0].index == self._rounds]
        size = len(self._states)
        oldest = sorted(self._delivered, key=lambda pair: pair[0].version)[:size]
        chosen = {id(credit) for credit, _ in oldest}
        remaining = sorted(credit.version for credit in self._pending() if id(credit) not in chosen)
        # The rest will fill the later rounds, oldest first. Wait if any would then be too old.
        for position, version in enumerate(remaining):
            learned_in_round = self._rounds + 1 + position // size
            if learned_in_round - version > self.lag:
                return []
        return oldest

    def _pending(self) -> list[Credit]:
        """Return the credits whose rollouts are being collected, or wait to be learned from."""
        outstanding = [state.outstanding for state in self._states.values() if state.outstanding]
        return outstanding + [credit for credit, _ in self._delivered]
