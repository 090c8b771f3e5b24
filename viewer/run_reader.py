"""Reads what the viewer shows of a run from its folder: what it is, how it does, and its events."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rollcast.runtime.files import read_json, read_tail
from rollcast.runtime.migration import logged_error
from rollcast.runtime.progress import STEPS
from rollcast.runtime.run_files import CONFIG, FAILURE, LIVE, LOG, SUMMARY, RunStatus, StatusReader
from rollcast.viewer.curve import MAX_POINTS, Curve
from rollcast.viewer.events import EventHistory
from rollcast.viewer.health import MISSING, Health, ended_health, failed_health, running_health

_TAIL_BYTES = 1 << 18

Bottleneck = dict[str, Any]
"""The `stage` that limits a run's speed, the `settings` to try, and a sentence of `advice`."""


class RunReader:
    def __init__(
        self,
        folder: Path,
        find_bottleneck: Callable[[], Bottleneck | None] = lambda: None,
        max_points: int = MAX_POINTS,
    ) -> None:
        self._folder = folder
        self._find_bottleneck = find_bottleneck
        self._status = StatusReader(folder)
        self._curve = Curve(folder, max_points)
        self._config = _CachedFile(folder / CONFIG, _read_config)
        self._events = EventHistory(folder)
        self._was_made = False
        """Whether the folder has been seen. A sweep's job may have none until its turn."""

    def read(self) -> dict[str, Any]:
        """Return the run as the page's script expects it."""
        status, summary, health = self._update()
        latest = self._curve.latest_metrics()
        return {
            "name": str(self._folder),
            "state": "missing" if health is MISSING else status.state,
            "health": health._asdict(),
            "config": self._config.read(),
            "servers": status.servers,
            "ranks": status.ranks,
            "curve": self._curve.points(),
            **self._curve.game_curves(),
            "events": list(self._events.latest),
            "event_count": self._events.count,
            "marks": self._events.marks(),
            "bottleneck": self._find_bottleneck(),
            "speed": summary.get("steps_per_second", latest.get("time/fps")),
            "episodes": summary.get("episodes", latest.get("time/episodes")),
            "restarts": summary.get("restarts", latest.get("time/restarts")),
            "seconds": summary.get("seconds", latest.get("time/time_elapsed")),
        }

    def read_briefly(self, columns: list[str]) -> dict[str, Any]:
        """Return what a sweep's page needs of the run, with the curves of some columns."""
        *_, health = self._update()
        return {
            "status": health.status,
            "headline": health.headline,
            "steps": self._curve.latest_metrics().get(STEPS),
            "curves": {column: self._curve.points_of(column) for column in columns},
        }

    def _update(self) -> tuple[RunStatus, dict[str, Any], Health]:
        """Read what is new, and return the run's status, summary and health."""
        status = self._status.read()
        self._curve.update()
        self._events.update()
        summary = read_json(self._folder / SUMMARY) or {}
        if status.state == "running":
            health = running_health(status, self._events.unrecovered)
        elif self._was_made and not self._folder.exists():
            health = MISSING
        elif status.state == "failed" or (status.state == "stopped" and self._last_error()):
            health = self._failure()
        else:
            health = ended_health(status.state, summary)
        self._was_made = self._was_made or self._folder.exists()
        return status, summary, health

    def _failure(self) -> Health:
        """Return a failed run's health, with the cause from the most telling file that has one."""
        cause = self._last_error() or read_tail(self._folder / FAILURE, _TAIL_BYTES)
        if not cause and (self._folder / SUMMARY).exists():
            cause = logged_error(read_tail(self._folder / LOG, _TAIL_BYTES))
        return failed_health(cause.strip(), left_live_file=(self._folder / LIVE).exists())

    def _last_error(self) -> str:
        """Return the last event's text if it is an error.

        A resume that fails as it sets up leaves the earlier summary, and only adds this event.
        """
        events = self._events.latest
        return events[-1]["text"] if events and events[-1]["kind"] == "error" else ""


class _CachedFile:
    """Parses a file again only when it has changed. A missing file gives None."""

    def __init__(self, path: Path, parse: Callable[[Path], Any]) -> None:
        self._path = path
        self._parse = parse
        self._version: tuple[int, int] | None = None
        self._content: Any = None

    def read(self) -> Any:
        try:
            stat = self._path.stat()
        except OSError:
            return None
        if (stat.st_mtime_ns, stat.st_size) != self._version:
            self._content = self._parse(self._path)
            self._version = stat.st_mtime_ns, stat.st_size
        return self._content


def _read_config(path: Path) -> dict[str, Any] | None:
    """Return the settings that the page names, or None if the file is damaged."""
    with suppress(OSError, yaml.YAMLError, LookupError, TypeError):
        config = yaml.safe_load(path.read_bytes())
        return {
            "agent": config["agent"]["name"],
            "environment": config["environment"]["id"],
            "seed": config["seed"],
            "target_return": config["training"]["target_return"],
        }
    return None
