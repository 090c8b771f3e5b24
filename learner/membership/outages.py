"""Tracks the groups whose env server does not answer, while the other groups do their share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_RECENT_S = 3.0


@dataclass
class Outages:
    """Which of a rank's groups are absent, and since when. Times are monotonic seconds."""

    servers: Mapping[int, str]
    """The server of each of the rank's groups. Empty if environments are inline."""
    last_heard: Mapping[str, float]
    """When each server last answered the rank. The threads that renew its holds update this."""
    timeout_s: float
    """How long the rank waits with every group absent before it ends the run."""
    are_restarted: bool = False
    """Whether the servers are the rank's own, which it starts again."""
    wait_s: float = 0.0
    """How long an exact run waits for an absent group before it goes on without it."""
    since: dict[int, float] = field(default_factory=dict)
    """When each absent group's server was found to be unreachable."""
    _given_up: set[int] = field(default_factory=set)

    @property
    def present(self) -> list[int]:
        return [group for group in self.servers if group not in self.since]

    @property
    def may_go_on(self) -> bool:
        """Whether to go on without an absent group. Waiting for it keeps the run exact."""
        return not self.are_restarted and len(set(self.servers.values())) > 1

    def answers(self, group: int, now: float) -> bool:
        """Return whether the group's server has answered the rank in the last few seconds."""
        return now - self._last_answer(group) < _RECENT_S

    def take_returned(self) -> list[int]:
        """Mark as present, and return, the absent groups whose server has answered again."""
        returned = [group for group, went in self.since.items() if self._last_answer(group) > went]
        for group in returned:
            del self.since[group]
        self._given_up.difference_update(returned)
        return returned

    def take_given_up(self, now: float, is_exact: bool) -> list[int]:
        """Return the absent groups that the rank is to go on without from now."""
        wait_s = self.wait_s if is_exact else 0
        overdue = {group for group, went in self.since.items() if now - went >= wait_s}
        groups = overdue - self._given_up if self.may_go_on and self.present else set()
        self._given_up |= groups
        return sorted(groups)

    def all_lost(self, now: float) -> bool:
        """Return whether absent groups have held up the run for longer than `timeout_s`."""
        is_held_up = bool(self.since) and not (self.present and self.may_go_on)
        return is_held_up and now - max(self.since.values()) > self.timeout_s

    def _last_answer(self, group: int) -> float:
        return self.last_heard.get(self.servers[group], 0)
