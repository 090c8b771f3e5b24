"""Reads what the viewer shows of a run from its folder: what it is, how it does, and its events."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rollcast.runtime.files import check_format, read_json, read_tail
from rollcast.runtime.run_files import (
    CONFIG,
    EVENTS,
    EVENTS_FORMAT,
    FAILURE,
    LIVE,
    LOG,
    SUMMARY,
    StatusReader,
)
from rollcast.viewer.curve import Curve
from rollcast.viewer.health import (
    MISSING,
    Health,
    ended_health,
    failed_health,
    running_health,
    with_exception_first,
)

_MAX_EVENTS = 100
_TAIL_BYTES = 1 << 18
_LOGGED_ERROR = re.compile(r"(?ms)^\S+ \S+ Failed in [^\n]*\n\S+ \S+ (.*?)\n\S+ \S+ The run is in ")

Bottleneck = dict[str, Any]
"""The `stage` that limits a run's speed, the `settings` to try, and a sentence of `advice`."""


class RunReader:
    def __init__(
        self, folder: Path, find_bottleneck: Callable[[], Bottleneck | None] = lambda: None
    ) -> None:
        self._folder = folder
        self._find_bottleneck = find_bottleneck
        self._status = StatusReader(folder)
        self._curve = Curve(folder)
        self._config = _CachedFile(folder / CONFIG, _read_config)
        self._events = _CachedFile(folder / EVENTS, _read_events)

    def read(self) -> dict[str, Any]:
        """Return the run as the page's script expects it."""
        status = self._status.read()
        self._curve.update()
        latest = self._curve.latest_metrics()
        summary = read_json(self._folder / SUMMARY) or {}
        events = self._events.read() or []
        if status.state == "running":
            health = running_health(status, events)
        elif not self._folder.exists():
            health = MISSING
        elif status.state == "failed" or (status.state == "stopped" and _ends_in_error(events)):
            health = self._failure(events)
        else:
            health = ended_health(status.state, summary)
        return {
            "name": str(self._folder),
            "state": "missing" if health is MISSING else status.state,
            "health": health._asdict(),
            "config": self._config.read(),
            "servers": status.servers,
            "ranks": status.ranks,
            "curve": self._curve.points(),
            **self._curve.game_curves(),
            "events": events,
            "bottleneck": self._find_bottleneck(),
            "speed": summary.get("steps_per_second", latest.get("time/fps")),
            "episodes": summary.get("episodes", latest.get("time/episodes")),
            "restarts": summary.get("restarts", latest.get("time/restarts")),
            "seconds": summary.get("seconds", latest.get("time/time_elapsed")),
        }

    def _failure(self, events: list[dict[str, Any]]) -> Health:
        """Find why the run failed, in the most telling file that says."""
        if _ends_in_error(events):
            cause = events[-1]["text"]
        else:
            cause = read_tail(self._folder / FAILURE, _TAIL_BYTES)
        if not cause and (self._folder / SUMMARY).exists():  # from before there were events
            cause = "".join(_LOGGED_ERROR.findall(read_tail(self._folder / LOG, _TAIL_BYTES))[-1:])
        return failed_health(cause.strip(), left_live_file=(self._folder / LIVE).exists())


def _ends_in_error(events: list[dict[str, Any]]) -> bool:
    """A resume that fails as it sets up leaves the earlier summary, and only adds this event."""
    return bool(events) and events[-1]["kind"] == "error"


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


def _read_events(path: Path) -> list[dict[str, Any]]:
    events = []
    for line in read_tail(path, _TAIL_BYTES).splitlines()[-_MAX_EVENTS:]:
        with suppress(ValueError):  # the first line may be cut, and the last half written
            event = json.loads(line)
            check_format(path, event, EVENTS_FORMAT)
            events.append(event | {"text": with_exception_first(event["text"])})
    return events
