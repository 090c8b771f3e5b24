"""Writes `trace.json`: every process's stages on one timeline, which Perfetto can open."""

import json
import time
from pathlib import Path

from rollcast.learner.reporting import Round
from rollcast.runtime.files import append_whole, write_atomically

MAX_SPANS = 1_000_000


class Trace:
    """Writes each round's spans. The format needs no closing bracket, so a kill loses nothing."""

    def __init__(self, path: Path) -> None:
        self.spans = 0
        self._path = path
        self._started = time.time()
        self._pids: dict[str, int] = {}
        write_atomically(path, b'[{"ph": "M", "name": "rollcast", "pid": 0, "args": {"format": 1}}')

    def add(self, latest: Round) -> None:
        events: list[dict] = []
        for reporter, times in latest.times:
            # A span names a worker if an actor reports it on that worker's behalf.
            for worker, stage, began, seconds in times["spans"][: MAX_SPANS - self.spans]:
                process = worker or reporter
                if process not in self._pids:
                    events.append(self._add_process(process))
                name = "environment" if worker else stage
                events.append(self._span_event(process, name, began, seconds))
                self.spans += 1
        append_whole(self._path, "".join(f",\n{json.dumps(event)}" for event in events))

    def close(self) -> None:
        append_whole(self._path, "]\n")

    def _add_process(self, process: str) -> dict:
        """Number a new process, and return the event that names it."""
        pid = len(self._pids) + 1
        self._pids[process] = pid
        return {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}}

    def _span_event(self, process: str, stage: str, began: float, seconds: float) -> dict:
        # Both ends are rounded alike, or adjacent spans would overlap, which Perfetto refuses.
        start_us = max(0, round((began - self._started) * 1e6))
        end_us = round((began + seconds - self._started) * 1e6)
        duration_us = max(0, end_us - start_us - 1)
        pid = self._pids[process]
        return {
            "ph": "X",
            "name": stage,
            "pid": pid,
            "tid": pid,
            "ts": start_us,
            "dur": duration_us,
        }
