"""Follows all the runs of a sweep or a search, for the page that shows them together."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rollcast.runtime.progress import RATING, RETURN
from rollcast.viewer.run_reader import RunReader

_POINTS_PER_RUN = 100
_READING_S = 0.25
"""How long one call may read for. The runs of a large sweep take turns."""
_UNREAD: dict[str, Any] = {"status": "reading", "headline": "", "steps": None, "curves": {}}


class ListedRun(NamedTuple):
    folder: str
    """The run's path within the sweep's or the search's folder."""
    settings: str
    """The settings that set the run apart from the others. Replicas have the same."""
    seed: int | None
    verdict: str = ""
    """A state that only the search knows, such as `pruned`."""
    score: float | None = None


class Listing(NamedTuple):
    kind: str
    """`sweep` or `search`."""
    runs: list[ListedRun]
    metric: str = RETURN
    """The column of `progress.csv` by which the runs are compared."""


class Overview:
    """Reads the state of every run in a sweep or a search. It is not thread-safe."""

    def __init__(self, folder: Path, list_runs: Callable[[], Listing]) -> None:
        self.folder = folder
        self._list_runs = list_runs
        self.listing = list_runs()
        self._readers: dict[str, RunReader] = {}
        self._briefs: dict[str, dict[str, Any]] = {}
        self._read_at: dict[str, float] = {}

    def read(self) -> dict[str, Any]:
        """Return the runs as the page's script expects them."""
        self.listing = self._list_runs()
        runs = self.listing.runs
        deadline = time.monotonic() + _READING_S
        for run in sorted(runs, key=lambda run: self._read_at.get(run.folder, -math.inf)):
            self._read_run(run.folder)
            if time.monotonic() > deadline:
                break
        briefs = [self._briefs.get(run.folder, _UNREAD) for run in runs]
        metric = self.listing.metric
        if metric == RETURN and any(brief["curves"].get(RATING) for brief in briefs):
            metric = RATING  # in self-play the return says nothing of progress
        return {
            "name": str(self.folder),
            "kind": self.listing.kind,
            "metric": metric,
            "runs": [_row(run, brief, metric) for run, brief in zip(runs, briefs, strict=True)],
        }

    def _read_run(self, folder: str) -> None:
        if folder not in self._readers:
            self._readers[folder] = RunReader(self.folder / folder, max_points=_POINTS_PER_RUN)
        self._briefs[folder] = self._readers[folder].read_briefly([self.listing.metric, RATING])
        self._read_at[folder] = time.monotonic()


def _row(run: ListedRun, brief: dict[str, Any], metric: str) -> dict[str, Any]:
    return {
        "folder": run.folder,
        "settings": run.settings,
        "seed": run.seed,
        "score": run.score,
        "status": run.verdict or brief["status"],
        "headline": "" if run.verdict == "pruned" else brief["headline"],
        "steps": brief["steps"],
        "curve": brief["curves"].get(metric, []),
    }
