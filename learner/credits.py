"""Decides which rollouts may be collected, by which policy version, and which make up a round.

A round has as many rollouts as the rank has groups, and learning from it makes the next version.
No credit is issued that could not be learned from in time, so no queue can grow.

In step, round k is every group's rollout k, acted by version max(0, k - lag). Running free, groups
act with the latest version and a round is whichever rollouts are oldest, so the learner waits for
a slow group only when its rollout would otherwise be over `lag` old.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from rollcast.actors.messages import Carry, Credit, RolloutResult


@dataclass
class _Account:
    epoch: int
    index: int = 0
    """The rollout that is being collected, or is next to be."""
    carry: Carry | None = None
    out: Credit | None = None


class Ledger:
    def __init__(self, groups: Iterable[int], lag: int, free: bool = False, epoch: int = 0) -> None:
        self.groups = list(groups)
        self.lag = lag
        self.free = free
        self._accounts = {group: _Account(epoch) for group in self.groups}
        self._delivered: list[tuple[Credit, RolloutResult]] = []
        self._rounds = 0

    @property
    def ready(self) -> bool:
        return len(self._next_round()) == len(self._accounts)

    @property
    def oldest_version(self) -> int:
        """No credit from now on names an older one."""
        return max(0, self._rounds - max(1, self.lag))

    def issue(self, group: int, latest_version: int) -> Credit | None:
        account = self._accounts[group]
        if account.out or (version := self._version_for(account, latest_version)) is None:
            return None
        account.out = Credit(group, account.epoch, account.index, version, account.carry)
        return account.out

    def deliver(self, delivery: RolloutResult) -> None:
        account = self._accounts[delivery.group]
        if account.out and delivery.epoch == account.epoch:
            self._delivered.append((account.out, delivery))
            account.index = account.index + 1
            account.carry = delivery.carry
            account.out = None

    def fault(self, group: int) -> None:
        """Start a new epoch: the group is reset, and the same rollout is collected again."""
        account = self._accounts[group]
        account.epoch = account.epoch + 1
        account.carry = None
        account.out = None

    def take(self) -> list[RolloutResult]:
        """Return the next round, in group order."""
        taken = {(credit.group, credit.index): delivery for credit, delivery in self._next_round()}
        self._delivered = [(c, d) for c, d in self._delivered if (c.group, c.index) not in taken]
        self._rounds += 1
        return [taken[key] for key in sorted(taken)]

    def _version_for(self, account: _Account, latest: int) -> int | None:
        """Return the version for an account's next rollout, or None if it must wait."""
        if self.free:
            turn = self._rounds + len(self._unlearned()) // len(self._accounts)
            return latest if turn - latest <= self.lag else None
        version = max(0, account.index - self.lag)
        return version if version <= latest else None

    def _next_round(self) -> list[tuple[Credit, RolloutResult]]:
        """Return it, or less than all of it if it is not ready."""
        if not self.free:
            return [pair for pair in self._delivered if pair[0].index == self._rounds]
        size = len(self._accounts)
        oldest = sorted(self._delivered, key=lambda pair: pair[0].version)[:size]
        chosen = {id(credit) for credit, _ in oldest}
        left = sorted(credit.version for credit in self._unlearned() if id(credit) not in chosen)
        late = (self._rounds + 1 + n // size - version > self.lag for n, version in enumerate(left))
        return [] if any(late) else oldest

    def _unlearned(self) -> list[Credit]:
        out = [account.out for account in self._accounts.values() if account.out]
        return out + [credit for credit, _ in self._delivered]
