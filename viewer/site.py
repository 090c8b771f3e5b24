"""What one viewer has to show: a single dashboard, or an overview and a dashboard for each run.

One thread calls `update` and `close`, since it owns the sockets. Any thread may call the rest.
"""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from rollcast.viewer.dashboard import Dashboard
from rollcast.viewer.overview import Overview

_KEPT_S = 10.0
"""How long a run is followed after its page last asked."""
_IDLE_S = 0.1


class Site(Protocol):
    def dashboard(self, run: str) -> Dashboard | None:
        """Return the dashboard of a listed run's folder, or the only one if `run` is empty."""

    def state(self, run: str) -> dict[str, Any] | None:
        """Return what a page gets from `/state`, or None if there is no such run."""

    def update(self) -> None:
        """Wait for about a frame, and bring the dashboards up to date."""

    def close(self) -> None: ...


class SingleSite:
    """Shows one run or one env server."""

    def __init__(self, dashboard: Dashboard) -> None:
        self._dashboard = dashboard
        self.update = dashboard.update
        self.close = dashboard.close

    def dashboard(self, run: str) -> Dashboard | None:
        return None if run else self._dashboard

    def state(self, run: str) -> dict[str, Any] | None:
        return None if run else self._dashboard.state


class SweepSite:
    """Shows a sweep or a search. It connects to a run only while that run's page is open."""

    def __init__(self, overview: Overview, open_run: Callable[[Path], Dashboard]) -> None:
        self._overview = overview
        self._open_run = open_run
        self._dashboards: dict[str, Dashboard] = {}
        self._asked_at: dict[str, float] = {}
        self._reading = threading.Lock()
        self._opening = threading.Lock()

    def dashboard(self, run: str) -> Dashboard | None:
        with self._opening:
            if run not in self._dashboards:
                if not any(run == listed.folder for listed in self._overview.listing.runs):
                    return None
                self._dashboards[run] = self._open_run(self._overview.folder / run)
            self._asked_at[run] = time.monotonic()
            return self._dashboards[run]

    def state(self, run: str) -> dict[str, Any] | None:
        if not run:
            with self._reading:
                return {"overview": self._overview.read()}
        if not (dashboard := self.dashboard(run)):
            return None
        listing = self._overview.listing
        settings = "".join(listed.settings for listed in listing.runs if listed.folder == run)
        return dashboard.state | {"part_of": {"kind": listing.kind, "settings": settings}}

    def update(self) -> None:
        with self._opening:
            for run in list(self._dashboards):
                if time.monotonic() - self._asked_at[run] > _KEPT_S:
                    self._dashboards.pop(run).close()
            dashboards = list(self._dashboards.values())
        for dashboard in dashboards:
            dashboard.update()
        if not dashboards:
            time.sleep(_IDLE_S)

    def close(self) -> None:
        with self._opening:
            for dashboard in self._dashboards.values():
                dashboard.close()
