"""The names of the files in a run's folder that several commands read, and the run's status."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

from rollcast.runtime.files import check_format, read_json

CONFIG = "config.yaml"
PROGRESS = "progress.csv"
SUMMARY = "summary.json"
LOG = "train.log"
FAILURE = "failure.txt"
LIVE = "live.json"
LIVE_FORMAT = 1

_STALE_AFTER_S = 30.0
"""A run rewrites `live.json` every second, so an older file was left by a run that was killed."""

RunState = Literal["queued", "running", "done", "stopped", "failed"]


class Location(TypedDict):
    """The machine that a process is on, and the addresses at which it listens."""

    host: str
    addresses: list[str]


@dataclass(frozen=True)
class RunStatus:
    """A run's state and, only while it is running, what `live.json` says of its processes."""

    state: RunState
    learner: Location | None = None
    """Rank 0, which guest actors join."""
    servers: list[Location] = field(default_factory=list)
    ranks: list[dict[str, Any]] = field(default_factory=list)
    """Each rank's host, its share of time spent learning, and its actors."""


def read_status(folder: Path) -> RunStatus:
    if live := read_json(folder / LIVE):
        check_format(folder / LIVE, live, LIVE_FORMAT)
        if time.time() - live["time"] < _STALE_AFTER_S:
            return RunStatus("running", live["learner"], live["servers"], live["ranks"])
    return RunStatus(_state_when_not_running(folder))


def _state_when_not_running(folder: Path) -> RunState:
    if (folder / FAILURE).exists():
        return "failed"
    if summary := read_json(folder / SUMMARY):
        match summary["stop_reason"]:
            case "error":
                return "failed"
            case "interrupted":
                return "stopped"
        return "done"
    # A run that began its log and wrote no summary was killed.
    return "failed" if (folder / LOG).exists() else "queued"
