"""Writes `events.jsonl`: a run's starts, faults, stalls, recoveries and ends, one to a line."""

import json
import re
import time
from contextlib import suppress
from pathlib import Path

from rollcast.learner.events import LoggedKind
from rollcast.runtime.files import append_whole, read_tail
from rollcast.runtime.run_files import EVENTS, EVENTS_FORMAT

_MAX_CHARACTERS = 8000
_SERVER_LOG_TAIL_BYTES = 1 << 16
_WORKER_EXIT = re.compile(r"(?m)(Worker \d+ .*) Starting another\.$")


def append_event(folder: Path, kind: LoggedKind, text: str, steps: int | None) -> None:
    """Add an event that happened after `steps` steps. A long text loses its middle."""
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[: _MAX_CHARACTERS // 2]}\n[...]\n{text[-_MAX_CHARACTERS // 2 :]}"
    event = {"format": EVENTS_FORMAT, "time": time.time(), "steps": steps, "kind": kind}
    with suppress(OSError):  # `RunLogger` reports a full disk
        append_whole(folder / EVENTS, json.dumps(event | {"text": text}) + "\n")


class WorkerExits:
    """Reads how workers ended from the logs of a run's own env servers, which alone know that."""

    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._bytes_read: dict[Path, int] = {}
        self.take()  # those from before a resume

    def take(self) -> list[str]:
        """Return a sentence for each worker that has ended since the last call."""
        exits = []
        for log in sorted(self._logs.glob("envserver-*.log")):
            with suppress(OSError):
                size = log.stat().st_size
                unread = min(size - self._bytes_read.get(log, 0), _SERVER_LOG_TAIL_BYTES)
                exits += _WORKER_EXIT.findall(read_tail(log, unread))
                self._bytes_read[log] = size
        return exits
