"""Decides which rollouts may be collected, by which policy version, and which make up a round.

A round has as many rollouts as the rank has groups, and learning from it makes the next version.
No credit is issued that could not be learned from in time, so no queue can grow.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from rollcast.actors.messages import Carry, Credit, Delivery


@dataclass
class _Account:
    epoch: int = 0
    index: int = 0
    """The rollout that is being collected, or is next to be."""
    carry: Carry | None = None
    out: Credit | None = None


class Ledger(ABC):
    def __init__(self, groups: Iterable[int], lag: int) -> None:
        self.groups = list(groups)
        self._accounts = {group: _Account() for group in self.groups}
        self._lag = lag
        self._delivered: list[tuple[Credit, Delivery]] = []
        self._rounds = 0

    @abstractmethod
    def _version_for(self, account: _Account, latest: int) -> int | None:
        """Return the version for an account's next rollout, or None if it must wait."""

    @abstractmethod
    def _next_round(self) -> list[tuple[Credit, Delivery]]:
        """Return it, or less than all of it if it is not ready."""

    @property
    def ready(self) -> bool:
        return len(self._next_round()) == len(self._accounts)

    @property
    def oldest_version(self) -> int:
        """No credit from now on names an older one."""
        return max(0, self._rounds - max(1, self._lag))

    def is_out(self, group: int) -> bool:
        return self._accounts[group].out is not None

    def issue(self, group: int, latest_version: int) -> Credit | None:
        account = self._accounts[group]
        if account.out or (version := self._version_for(account, latest_version)) is None:
            return None
        account.out = Credit(group, account.epoch, account.index, version, account.carry)
        return account.out

    def deliver(self, delivery: Delivery) -> None:
        account = self._accounts[delivery.group]
        if account.out and delivery.epoch == account.epoch:
            self._delivered.append((account.out, delivery))
            account.index, account.carry, account.out = account.index + 1, delivery.carry, None

    def fault(self, group: int) -> None:
        """Start a new epoch: the group is reset, and the same rollout is collected again."""
        account = self._accounts[group]
        account.epoch, account.carry, account.out = account.epoch + 1, None, None

    def take(self) -> list[Delivery]:
        """Return the next round, in group order."""
        taken = {(credit.group, credit.index): delivery for credit, delivery in self._next_round()}
        self._delivered = [(c, d) for c, d in self._delivered if (c.group, c.index) not in taken]
        self._rounds += 1
        return [taken[key] for key in sorted(taken)]


class InStep(Ledger):
    """Round k is every group's rollout k, which is acted by version max(0, k - lag)."""

    def _version_for(self, account: _Account, latest: int) -> int | None:
        version = max(0, account.index - self._lag)
        return version if version <= latest else None

    def _next_round(self) -> list[tuple[Credit, Delivery]]:
        return [pair for pair in self._delivered if pair[0].index == self._rounds]


class FreeRunning(Ledger):
    """Groups act with the latest version, and a round is whichever rollouts are oldest.

    The learner waits for a slow group only when its rollout would otherwise be over `lag` old.
    """

    def _version_for(self, account: _Account, latest: int) -> int | None:
        turn = self._rounds + len(self._unlearned()) // len(self._accounts)
        return latest if turn - latest <= self._lag else None

    def _next_round(self) -> list[tuple[Credit, Delivery]]:
        size = len(self._accounts)
        oldest = sorted(self._delivered, key=lambda pair: pair[0].version)[:size]
        chosen = {id(credit) for credit, _ in oldest}
        left = sorted(credit.version for credit in self._unlearned() if id(credit) not in chosen)
        late = (
            self._rounds + 1 + n // size - version > self._lag for n, version in enumerate(left)
        )
        return [] if any(late) else oldest

    def _unlearned(self) -> list[Credit]:
        out = [account.out for account in self._accounts.values() if account.out]
        return out + [credit for credit, _ in self._delivered]
