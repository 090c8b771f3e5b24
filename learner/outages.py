"""Groups whose server does not answer. The rank's other groups do their share until it does."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_RECENT_S = 3.0


@dataclass
class Outages:
    """Times are monotonic seconds."""

    servers: Mapping[int, str]
    """The server of each of the rank's groups."""
    last_heard: Mapping[str, float]
    """When each server last answered. Others keep it up to date."""
    patience_s: float
    since: dict[int, float] = field(default_factory=dict)
    """When each absent group went."""

    @property
    def present(self) -> list[int]:
        return [group for group in self.servers if group not in self.since]

    def answers(self, group: int, now: float) -> bool:
        return now - self.last_heard.get(self.servers[group], 0) < _RECENT_S

    def take_returned(self) -> list[int]:
        back = [
            g for g, gone in self.since.items() if self.last_heard.get(self.servers[g], 0) > gone
        ]
        for group in back:
            del self.since[group]
        return back

    def hopeless(self, now: float) -> bool:
        all_gone = bool(self.since) and not self.present
        return all_gone and now - max(self.since.values()) > self.patience_s
