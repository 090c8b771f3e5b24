"""`trace.json`: every process's stages on one timeline, in the format that Perfetto opens."""

import json
import time
from pathlib import Path

from rollcast.learner.loop import Round
from rollcast.runtime.files import append_whole

MOST_SPANS = 1_000_000


class Trace:
    """The file opens even after a kill, since the format does without its closing bracket."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._began = time.time()
        self.spans = 0
        self._processes: dict[str, int] = {}
        path.write_text('[{"ph": "M", "name": "rollcast", "pid": 0, "args": {"format": 1}}')

    def add(self, latest: Round) -> None:
        events: list[dict] = []
        for owner, times in latest.times:
            for process, stage, began, seconds in times["spans"][: MOST_SPANS - self.spans]:
                if (name := process or owner) not in self._processes:
                    pid = self._processes[name] = len(self._processes) + 1
                    events.append(
                        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
                    )
                # Rounded alike at both ends, or neighbours would overlap, which Perfetto refuses.
                start, end = (round((t - self._began) * 1e6) for t in (began, began + seconds))
                pid = self._processes[name]
                stage = "environment" if process else stage
                where = {
                    "pid": pid,
                    "tid": pid,
                    "ts": max(0, start),
                    "dur": max(0, end - max(0, start) - 1),
                }
                events.append({"ph": "X", "name": stage, **where})
                self.spans += 1
        append_whole(self._path, "".join(f",\n{json.dumps(event)}" for event in events))

    def close(self) -> None:
        append_whole(self._path, "]\n")
