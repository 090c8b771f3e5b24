"""Decides which rollouts may be collected, and by which policy version.

Rollout k is acted by version max(0, k - lag), and version k + 1 is learned from rollout k. A
credit waits for its version, so no group runs more than `lag` rounds ahead and no queue can grow.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from rollcast.actors.messages import Carry, Credit, Delivery


@dataclass
class _Account:
    epoch: int = 0
    index: int = 0
    """The rollout that is being collected, or is next to be."""
    carry: Carry | None = None
    out: bool = False
    delivered: deque[Delivery] = field(default_factory=deque)


class Ledger:
    def __init__(self, groups: Iterable[int], lag: int) -> None:
        self._accounts = {group: _Account() for group in groups}
        self._lag = lag

    @property
    def ready(self) -> bool:
        return all(account.delivered for account in self._accounts.values())

    @property
    def oldest_version(self) -> int:
        """The oldest version that a credit may still name."""
        return max(0, min(account.index for account in self._accounts.values()) - self._lag)

    def is_out(self, group: int) -> bool:
        return self._accounts[group].out

    def issue(self, group: int, latest_version: int) -> Credit | None:
        account = self._accounts[group]
        version = max(0, account.index - self._lag)
        if account.out or version > latest_version:
            return None
        account.out = True
        return Credit(group, account.epoch, account.index, version, account.carry)

    def deliver(self, delivery: Delivery) -> None:
        account = self._accounts[delivery.group]
        if delivery.epoch == account.epoch:
            account.delivered.append(delivery)
            account.index, account.carry, account.out = account.index + 1, delivery.carry, False

    def fault(self, group: int) -> None:
        """Start a new epoch: the group is reset, and the same rollout is collected again."""
        account = self._accounts[group]
        account.epoch, account.carry, account.out = account.epoch + 1, None, False

    def take(self) -> list[Delivery]:
        """Return the next round, in group order."""
        return [account.delivered.popleft() for account in self._accounts.values()]
