"""Times the steady part of a Rollcast run, from the rows of its `progress.csv`.

`training.seconds` counts the first round, which records and compiles, so no value of it gives a
turn of a known length. The summary's speed leaves that round out, but counts the next, which the
actors collected in the meantime. So the run has no limit, and is stopped once it has been timed.
"""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from support.runs import SAMPLE_EVERY_S, megabytes_of, summary_of

from rollcast.runtime.progress import SECONDS, STEPS, ProgressReader
from rollcast.runtime.run_files import PROGRESS

_POLL_S = 0.1
_WARM_UP_ROWS = 2
"""The clock starts at this row, of those that follow an update."""


class Totals(NamedTuple):
    """A run's totals at the end of a round."""

    steps: float
    updates: float
    seconds: float


class Progress:
    """The totals that a run has logged since it began to update."""

    def __init__(self, run: Path) -> None:
        self._reader = ProgressReader(run / PROGRESS)
        self._rows: list[dict[str, str]] = []

    def read(self) -> list[Totals]:
        for row in self._reader.new_rows():
            self._rows[row.number :] = [row.by_column()]  # a new column restarts the numbers
        return [self._totals(row) for row in self._rows if float(row.get("train/n_updates") or 0)]

    def _totals(self, row: dict[str, str]) -> Totals:
        first = self._rows[0]
        steps = float(row[STEPS])
        # The last row is written as the run stops. Its speed tells when its round ended.
        since_first_s = (steps - float(first[STEPS])) / float(row.get("time/fps") or "inf")
        return Totals(steps, float(row["train/n_updates"]), float(first[SECONDS]) + since_first_s)


def time_and_stop(
    process: subprocess.Popen, run: Path, seconds: float, has_long_rounds: bool
) -> tuple[Totals, float]:
    """Let a run warm up and train for `seconds`. Return what it did in them, and its peak MB.

    With `has_long_rounds`, also wait for a row, which shows that a timed round has ended.
    """
    progress = Progress(run)

    def wait(seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
            sys.exit(f"This ended before it was timed: {process.args}")

    while len(progress.read()) < _WARM_UP_ROWS:
        wait(_POLL_S)
    deadline = time.monotonic() + seconds
    megabytes = 0.0
    while (left_s := deadline - time.monotonic()) > 0:
        wait(min(left_s, SAMPLE_EVERY_S))
        megabytes = max(megabytes, megabytes_of(process.pid))
    while has_long_rounds and len(progress.read()) == _WARM_UP_ROWS:
        wait(_POLL_S)
    process.terminate()
    process.wait()
    if summary_of(run)["stop_reason"] != "interrupted":
        sys.exit(f"This failed: {process.args}")
    totals = progress.read()
    start, end = totals[_WARM_UP_ROWS - 1], totals[-1]
    if end.steps == start.steps:
        sys.exit(f"No round ended in {seconds:g} s. Raise --scale.")
    return Totals(*(last - first for first, last in zip(start, end, strict=True))), megabytes
