"""Notices when a run has stalled, by comparing its present wait with its recent ones.

A stall is only reported. It ends nothing, since a simulator may just be slow for once.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from rollcast.learner.events import LoggedKind
from rollcast.learner.reporting import Activity

_MIN_OVERDUE_S = 5.0
_OVERDUE_FACTOR = 3
"""The multiple of its longest recent duration after which an activity is overdue."""
_RECENT_TURNS = 10
_PROCESS_NAMES = {
    "rollcast.envserver.server.worker": "An env worker",
    "rollcast.envserver.server.control": "The env server",
    "rollcast.actors.actor": "An actor",
}


class StallDetector:
    """Times rank 0's activities. The round loop calls `begin`, and another thread calls `check`.

    `now` is always in monotonic seconds.
    """

    def __init__(
        self,
        record: Callable[[LoggedKind, str], None],
        find_stopped: Callable[[], list[str]],
        now: float,
    ) -> None:
        self._record = record
        self._find_stopped = find_stopped
        self._current: tuple[Activity, float] = "waiting", now
        self._recent: dict[Activity, deque[float]] = defaultdict(
            lambda: deque(maxlen=_RECENT_TURNS)
        )
        self._updates = 0
        self._waited_s = 0.0
        """How long the wait for this round had lasted, when a checkpoint interrupted it."""
        self._stall: tuple[float, int] | None = None
        """When the present stall began, and how many updates had begun by then."""
        self._ranks: tuple[list[dict[str, Any]], float] = [], now

    def begin(self, activity: Activity, now: float) -> None:
        previous, since = self._current
        if activity == previous:
            return
        if (previous, activity) == ("waiting", "saving"):
            self._waited_s = now - since  # or frequent checkpoints would hide any long wait
        else:
            self._recent[previous].append(now - since)
        if activity == "learning":
            self._updates += 1
            self._waited_s = 0.0
        self._current = activity, now - (self._waited_s if activity == "waiting" else 0.0)

    def ranks_reported(self, ranks: list[dict[str, Any]], now: float) -> None:
        self._ranks = ranks, now

    def check(self, now: float) -> dict[str, Any]:
        """Record the start or end of a stall, and return the `activity` of `live.json`."""
        updates = self._updates
        activity, since = self._current
        if self._stall and updates > self._stall[1]:
            self._record("recovery", f"Going again, after a stall of {now - self._stall[0]:.0f} s.")
            self._stall = None
        seconds = now - since
        longest = max(self._recent[activity], default=0.0)
        overdue = seconds > max(_MIN_OVERDUE_S, _OVERDUE_FACTOR * longest)
        is_long_wait = activity == "waiting" and seconds > _MIN_OVERDUE_S
        stopped = self._find_stopped() if is_long_wait else []
        # Before the first round there is no telling how long one should take.
        if not self._stall and (stopped or (is_long_wait and overdue and updates)):
            self._stall = since, updates
            self._record("stall", f"Stalled. {self._cause(stopped, now)}")
        if self._stall and activity != "finishing":
            stalled_s = now - self._stall[0]
            return {"name": "stalled", "seconds": stalled_s, "cause": self._cause(stopped, now)}
        name = "starting" if activity == "waiting" and not updates else activity
        return {"name": name, "seconds": seconds, "overdue": overdue}

    def _cause(self, stopped: list[str], now: float) -> str:
        ranks, reported_at = self._ranks
        if stopped:
            return f"{stopped[0]} is stopped, as by SIGSTOP or a debugger."
        if len(ranks) > 1 and now - reported_at > _MIN_OVERDUE_S / 2:
            return "Rank 0 is waiting for another rank."
        groups = sorted(group for rank in ranks for group in rank["awaited"])
        if not groups:
            return "It is waiting for an actor or an env server to come back."
        listed = ", ".join(map(str, groups[:8])) + (" and more" if groups[8:] else "")
        return (
            f"It is waiting for group{'s' * (len(groups) > 1)} {listed}. An environment is slow "
            "or has hung, or its process is stopped."
        )


def stopped_descendants() -> list[str]:
    """Name each process below this one that a signal or a debugger has stopped."""
    names = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                known = filter(None, map(_PROCESS_NAMES.get, process.cmdline()))
                names.append(f"{next(known, 'A process')} (pid {process.pid})")
    return names
