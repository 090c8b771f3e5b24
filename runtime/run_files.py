"""The names in a run's folder that several commands read, and the state that they add up to."""

import time
from pathlib import Path
from typing import Any

from rollcast.runtime.files import check_format, read_json

CONFIG = "config.yaml"
PROGRESS = "progress.csv"
SUMMARY = "summary.json"
LOG = "train.log"
FAILURE = "failure.txt"
LIVE = "live.json"
LIVE_FORMAT = 1
STEPS = "time/total_timesteps"
SECONDS = "time/time_elapsed"
RETURN = "rollout/ep_rew_mean"
"""Columns of `progress.csv`."""
_SILENT_S = 30.0


def read_live(folder: Path) -> dict[str, Any] | None:
    """Return None unless the run is running."""
    if live := read_json(folder / LIVE):
        check_format(folder / LIVE, live, LIVE_FORMAT)
    return live if live and time.time() - live["time"] < _SILENT_S else None


def state_of(folder: Path) -> str:
    """Return `queued`, `running`, `done`, `stopped` or `failed`."""
    if read_live(folder):
        return "running"
    if (folder / FAILURE).exists():
        return "failed"
    if summary := read_json(folder / SUMMARY):
        return {"error": "failed", "interrupted": "stopped"}.get(summary["stop_reason"], "done")
    return "failed" if (folder / LOG).exists() else "queued"
