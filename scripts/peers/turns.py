"""The peer's side of taking turns. It stays alive between them, so it starts and compiles once.

It reads a number of seconds from its input, trains for that long, and prints a line of JSON.
"""

import json
import os
import sys
import time

REPORT_PREFIX = "turn: "


def limit_cores(threads: int) -> None:
    """Limit JAX's threads, before it is imported. It starts one for each core that it may use."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])


class Turns:
    def __init__(self, parameters: int) -> None:
        """`parameters` is the size of the networks that are trained."""
        self._parameters = parameters
        self._start: tuple[float, int, int] | None = None
        self._seconds = 0.0

    def between_rounds(self, steps: int, updates: int) -> bool:
        """Take the totals so far. If the turn is over, report it and wait for the next.

        Return False when there are no more turns.
        """
        if self._start:
            started, first_steps, first_updates = self._start
            seconds = time.perf_counter() - started
            if seconds < self._seconds:
                return True
            report = {
                "speed": (steps - first_steps) / seconds,
                "updates_per_step": (updates - first_updates) / (steps - first_steps),
                "parameters": self._parameters,
            }
            print(f"{REPORT_PREFIX}{json.dumps(report)}", flush=True)
        line = sys.stdin.readline()
        if not line:
            return False
        self._seconds = float(line)
        self._start = time.perf_counter(), steps, updates
        return True
