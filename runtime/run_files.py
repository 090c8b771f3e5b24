"""The names of the files in a run's folder that several commands read, and the run's status."""

import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import psutil

from rollcast.runtime.files import check_format, read_json

CONFIG = "config.yaml"
PROGRESS = "progress.csv"
SUMMARY = "summary.json"
RESULTS = "test-results.json"
LOG = "train.log"
FAILURE = "failure.txt"
LIVE = "live.json"
LIVE_FORMAT = 1
EVENTS = "events.jsonl"
EVENTS_FORMAT = 1

STOP_MESSAGES = {
    "target_return": "Reached the target return",
    "steps": "Reached the step limit",
    "episodes": "Reached the episode limit",
    "seconds": "Reached the time limit",
    "callback": "Stopped by a callback",
    "interrupted": "Interrupted",
    "error": "Failed",
}
"""What each `stop_reason` in `summary.json` means."""

_STALE_AFTER_S = 30.0
"""The age of `live.json`, rewritten every second, at which a run on another machine is lost."""

RunState = Literal["queued", "running", "done", "stopped", "failed"]


class Location(TypedDict):
    """The machine that a process is on, and the addresses at which it listens."""

    host: str
    addresses: list[str]
    inline: NotRequired[bool]
    """Among the servers, true for an actor that gives pictures of its inline environments."""


@dataclass(frozen=True)
class RunStatus:
    """A run's state and, only while it is running, what `live.json` says of its processes."""

    state: RunState
    learner: Location | None = None
    """The location of rank 0, which guest actors join. None while the run is setting up."""
    servers: list[Location] = field(default_factory=list)
    ranks: list[dict[str, Any]] = field(default_factory=list)
    """Each rank's host, its share of time spent learning, and its actors."""
    activity: dict[str, Any] = field(default_factory=dict)
    """What rank 0 is doing and for how long, and whether the run has stalled."""
    silent_s: float = field(default=0.0, compare=False)
    """The seconds since the run last wrote `live.json`."""


class StatusReader:
    """Reads a run's status repeatedly. Once `live.json` has changed, silence is timed locally."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written_at: float | None = None
        """The `time` in the latest `live.json`, which is by the run's clock."""
        self._heard_at = 0.0

    def read(self) -> RunStatus:
        if live := read_json(self._folder / LIVE):
            check_format(self._folder / LIVE, live, LIVE_FORMAT)
            silent_s = self._silence(live["time"])
            process = live.get("process")
            is_visible = process and process["scope"] == _pid_scope()
            if _is_alive(process) if process and is_visible else silent_s < _STALE_AFTER_S:
                places = live["learner"], live["servers"], live["ranks"]
                return RunStatus("running", *places, live.get("activity", {}), silent_s)
        return RunStatus(_state_when_not_running(self._folder))

    def _silence(self, written_at: float) -> float:
        now = time.monotonic()
        if self._written_at is None:
            # The run's clock may differ from this one, and a file server stamps files by its own.
            stamps = [written_at]
            with suppress(OSError):
                stamps.append((self._folder / LIVE).stat().st_mtime)
            self._heard_at = now - min(abs(time.time() - stamp) for stamp in stamps)
        elif written_at != self._written_at:
            self._heard_at = now
        self._written_at = written_at
        return now - self._heard_at


def read_status(folder: Path) -> RunStatus:
    return StatusReader(folder).read()


def identify_process(pid: int) -> dict[str, Any]:
    """Return the `process` of `live.json`, by which a reader can tell whether it is alive."""
    return {"scope": _pid_scope(), "pid": pid, "started": _seconds_after_boot(psutil.Process(pid))}


def _pid_scope() -> str:
    """Return a name that two processes share only if each can look the other up by its pid."""
    parts = [socket.gethostname(), str(os.getuid())]
    with suppress(OSError):  # only Linux has these; containers may share a host's name
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return " ".join(parts)


def _is_alive(identity: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(identity["pid"])
        is_same = abs(_seconds_after_boot(process) - identity["started"]) < 2  # pids are reused
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _seconds_after_boot(process: psutil.Process) -> float:
    """Return a process's start in seconds after boot, which stays the same if the clock is set."""
    return process.create_time() - psutil.boot_time()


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
    # A run that began and wrote no summary was killed, or raised an exception.
    has_begun = any((folder / name).exists() for name in (LOG, LIVE, EVENTS))
    return "failed" if has_begun else "queued"
