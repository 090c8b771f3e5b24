"""Groups whose server does not answer. The rank's other groups do their share until it does."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Outages:
    """Times are monotonic seconds."""

    servers: Mapping[int, str]
    """The server of each of the rank's groups."""
    heard: Mapping[str, float]
    """When each server last answered. Others keep it up to date."""
    patience_s: float
    since: dict[int, float] = field(default_factory=dict)
    """When each absent group went."""

    def take_returned(self) -> list[int]:
        back = [g for g, gone in self.since.items() if self.heard.get(self.servers[g], 0) > gone]
        for group in back:
            del self.since[group]
        return back

    def hopeless(self, now: float) -> bool:
        all_gone = bool(self.since) and len(self.since) == len(self.servers)
        return all_gone and now - max(self.since.values()) > self.patience_s
