"""A stopwatch that divides all of a process's time among named stages."""

import time
from collections import defaultdict
from typing import Any

_UNIX_TIME_OFFSET = time.time() - time.perf_counter()


class Stopwatch:
    """Adds up the time spent in each stage.

    Stages nest: `with stopwatch("learning"):` pauses the current stage, and resumes it afterwards.
    """

    def __init__(self, stage: str = "other", tracing: bool = False) -> None:
        self.tracing = tracing
        self._stages = [stage]
        self._since = time.perf_counter()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._spans: list[Any] = []
        self._bytes = 0

    def __call__(self, stage: str) -> "Stopwatch":
        self._charge()
        self._stages.append(stage)
        return self

    def __enter__(self) -> None:
        """Do nothing, since `__call__` has already begun the stage."""

    def __exit__(self, *_: object) -> None:
        self._charge()
        self._stages.pop()

    def add(self, stage: str, seconds: float, process: str = "", began: Any = None) -> None:
        """Count time that another process or a device spent. `began` is a Unix time."""
        self._seconds[stage] += seconds
        if self.tracing and type(began) is float:
            self._spans.append((process, stage, began, seconds))

    def count_bytes(self, count: int) -> None:
        """Add to the count of bytes that have crossed a link to an env server."""
        self._bytes += count

    def take(self) -> dict[str, Any]:
        """Return the `seconds`, `spans` and `bytes` since the last call, and clear them.

        A span is (process, stage, Unix start time, seconds), where this process is named "".
        """
        self._charge()
        taken = {"seconds": dict(self._seconds), "spans": self._spans, "bytes": self._bytes}
        self._bytes = 0
        self._seconds = defaultdict(float)
        self._spans = []
        return taken

    def _charge(self) -> None:
        now = time.perf_counter()
        self._seconds[self._stages[-1]] += now - self._since
        if self.tracing:
            self._spans.append(
                ("", self._stages[-1], _UNIX_TIME_OFFSET + self._since, now - self._since)
            )
        self._since = now
