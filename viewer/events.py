"""Follows a run's `events.jsonl`: the latest events to list, and all the troubles to mark."""

import json
import re
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rollcast.runtime.files import check_format
from rollcast.runtime.run_files import EVENTS, EVENTS_FORMAT

_MAX_LISTED = 100
_MAX_MARKS = 500
_MARKED_KINDS = "fault", "stall", "error"
_BARE_TRACEBACK = re.compile(r"(?<!\n)Traceback \(most recent call last\):")

Event = dict[str, Any]


class _Mark(NamedTuple):
    steps: int
    kind: str
    headline: str
    killed: bool


class EventHistory:
    """Accumulates a run's events. A resume discards those of the steps past its checkpoint."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / EVENTS
        self._merged: list[dict[str, Any]] | None = None
        self._clear()

    def update(self) -> None:
        try:
            with self._path.open("rb") as file:
                file.seek(self._bytes_read - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:  # it is another run's now
                    self._clear()
                    file.seek(0)
                for line in file:
                    if line.endswith(b"\n"):  # or else it is half written
                        self._read_line(line)
        except OSError:
            self._clear()

    def marks(self) -> list[dict[str, Any]]:
        """Return the marks for the curves. If there are too many, neighbours share one."""
        if self._merged is None:
            self._merged = _merge(self._marks)
        return self._merged

    def _clear(self) -> None:
        self.latest: deque[Event] = deque(maxlen=_MAX_LISTED)
        self.count = 0
        self.unrecovered = ""
        """The latest fault's first line, until the run has recovered or started again."""
        self._marks: list[_Mark] = []
        self._merged = None
        self._bytes_read = 0
        self._last_line = b""

    def _read_line(self, line: bytes) -> None:
        with suppress(ValueError):
            event = json.loads(line)
            check_format(self._path, event, EVENTS_FORMAT)
            self._add(event | {"text": with_exception_first(event["text"])})
        self._bytes_read += len(line)
        self._last_line = line

    def _add(self, event: Event) -> None:
        kind = event["kind"]
        headline = event["text"].partition("\n")[0]
        if kind == "start":
            self._discard_after(event["steps"])
        if kind in ("start", "fault", "recovery"):
            self.unrecovered = headline if kind == "fault" else ""
        if kind in _MARKED_KINDS and event["steps"] is not None:
            self._marks.append(_Mark(event["steps"], kind, headline, "killed" in event))
        self.latest.append(event)
        self.count += 1
        self._merged = None

    def _discard_after(self, steps: int) -> None:
        """Discard the events past `steps`, except for the kills, which say why steps were lost."""

        def is_discarded(event_steps: int | None) -> bool:
            return (event_steps or 0) > steps or not steps  # a run with no checkpoint starts anew

        self._marks = [mark for mark in self._marks if mark.killed or not is_discarded(mark.steps)]
        for index, event in enumerate(list(self.latest)):
            if "killed" not in event and event["steps"] and is_discarded(event["steps"]):
                self.latest[index] = event | {"discarded": True}


def _merge(marks: list[_Mark]) -> list[dict[str, Any]]:
    """Return each mark with a `count` of the events that it stands for."""
    last_steps = max((mark.steps for mark in marks), default=0)
    merged: dict[tuple[str, int], dict[str, Any]] = {}
    for index, (steps, kind, headline, _) in enumerate(marks):
        place = steps * _MAX_MARKS // (last_steps + 1) if len(marks) > _MAX_MARKS else index
        first = {"steps": steps, "kind": kind, "text": headline, "count": 0}
        merged.setdefault((kind, place), first)["count"] += 1
    return list(merged.values())


def with_exception_first(text: str) -> str:
    """Put a traceback's last line before it, unless a line of explanation is there already."""
    exception = text.rpartition("\n")[2]
    return _BARE_TRACEBACK.sub(lambda opening: f"{exception}\n{opening[0]}", text, count=1)
