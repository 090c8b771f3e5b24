"""Writes `events.jsonl`: a run's starts, faults, stalls, recoveries and ends, one to a line."""

import json
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollcast.learner.events import LoggedKind
from rollcast.runtime.files import append_whole, read_tail
from rollcast.runtime.run_files import EVENTS, EVENTS_FORMAT, PROGRESS

_MAX_CHARACTERS = 8000
_TAIL_BYTES = 1 << 16
_STEPS_OF_ROW = re.compile(r"(?<=\n)(\d+),")
_WORKER_EXIT = re.compile(r"(?m)(Worker \d+ .*) Starting another\.$")


def append_event(
    folder: Path, kind: LoggedKind, text: str, steps: int | None, **fields: Any
) -> None:
    """Add an event that happened after `steps` steps. A long text loses its middle."""
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[: _MAX_CHARACTERS // 2]}\n[...]\n{text[-_MAX_CHARACTERS // 2 :]}"
    event = {"format": EVENTS_FORMAT, "time": time.time(), "steps": steps, "kind": kind}
    with suppress(OSError):  # `RunLogger` reports a full disk
        append_whole(folder / EVENTS, json.dumps(event | {"text": text} | fields) + "\n")


def record_kill(folder: Path, cause: str, checkpoint_steps: int, live: dict[str, Any]) -> None:
    """Add the fault that ended the run's last start, at the last step that it logged.

    `live` is its last `live.json`, if any. Call this before rows past the checkpoint are dropped.
    """
    tails = (read_tail(folder / table, _TAIL_BYTES) for table in (PROGRESS, "episodes.csv"))
    logged = [int(steps) for tail in tails for steps in _STEPS_OF_ROW.findall(tail)]
    text = f"{cause or 'The trainer was killed.'} The run goes on from step {checkpoint_steps:,}."
    append_event(
        folder, "fault", text, max(checkpoint_steps, live.get("steps", 0), *logged), killed=True
    )


class WorkerExits:
    """Reads how workers ended, from the logs of the env servers that the run started."""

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
                unread = min(size - self._bytes_read.get(log, 0), _TAIL_BYTES)
                exits += _WORKER_EXIT.findall(read_tail(log, unread))
                self._bytes_read[log] = size
        return exits
