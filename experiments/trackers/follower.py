"""A process that follows a run's folder and tells one tracker, so that training never waits."""

import math
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from rollcast.experiments.trackers.services import SERVICES, Metrics, Service
from rollcast.runtime.errors import explain
from rollcast.runtime.files import check_format, read_json, write_json
from rollcast.runtime.lifeline import Channel, run_child
from rollcast.runtime.progress import STEPS, ProgressReader
from rollcast.runtime.run_files import CONFIG, PROGRESS, SUMMARY

_FORMAT = 1
_SEND_EVERY_S = 5.0
_RETRY_AFTER_S = 10.0
_ROWS_AT_ONCE = 200


class Follower:
    """Sends a run's metrics to one tracker, and notes its progress in `tracker-NAME.json`."""

    def __init__(self, name: str, folder: Path, settings: dict[str, Any]) -> None:
        self._name = name
        self._folder = folder
        self._settings = settings
        self._file = folder / f"tracker-{name}.json"
        self._state = read_json(self._file) or {"format": _FORMAT, "id": None, "steps": -1}
        check_format(self._file, self._state, _FORMAT)
        self._service: Service | None = None
        self._reader = ProgressReader(folder / PROGRESS)
        self._unsent: list[Metrics] = []

    def go_to_store(self) -> None:
        """Change to the folder where the run began, if MLflow's default store is there."""
        started_in = self._folder / self._state.get("started_in", ".")
        if (started_in / "mlflow.db").exists():
            os.chdir(started_in)

    def send(self, is_over: bool) -> None:
        """Send what is new. After an exception, call this again: nothing is lost."""
        if not self._service or self._service.is_deleted():
            self._service = SERVICES[self._name](self._folder, self._settings, self._state["id"])
            if self._service.run_id != self._state["id"]:
                started_in = os.path.relpath(Path.cwd(), self._folder)
                self._remember(id=self._service.run_id, steps=-1, started_in=started_in)
                self._reader = ProgressReader(self._folder / PROGRESS)
                self._unsent = []
        rows = self._new_rows()
        while self._unsent or self._take(rows):
            self._service.log(self._unsent)
            self._remember(steps=self._unsent[-1][STEPS])
            self._unsent = []
        if is_over and (summary := read_json(self._folder / SUMMARY)):
            newest = sorted(self._folder.glob("checkpoints/step-*"))[-1:]
            names = "policy.safetensors", "checkpoint.json"
            files = [checkpoint / name for checkpoint in newest for name in names]
            self._service.finish(summary, [self._folder / CONFIG, *files])

    def _take(self, rows: Iterator[Metrics]) -> bool:
        self._unsent = list(islice(rows, _ROWS_AT_ONCE))
        return bool(self._unsent)

    def _new_rows(self) -> Iterator[Metrics]:
        for row in self._reader.new_rows():
            numbers = {name: float(cell) for name, cell in row.by_column().items() if cell}
            if numbers[STEPS] > self._state["steps"]:
                yield {name: x for name, x in numbers.items() if math.isfinite(x)}

    def _remember(self, **changes: Any) -> None:
        self._state |= changes
        write_json(self._file, self._state)


def main(spec: dict[str, Any], parent: Channel) -> None:
    os.nice(19)
    follower = Follower(spec["name"], Path(spec["folder"]), spec["settings"])
    follower.go_to_store()
    is_over = False
    has_reported = False
    while True:
        try:
            follower.send(is_over)
        except Exception as error:
            print(explain(error), flush=True)
            if is_over or not has_reported:  # the parent reads only at the end
                parent.send({"problem": f"{type(error).__name__}: {error}"[:300]})
            has_reported = True
            if is_over:
                return
            is_over = bool(parent.receive(_RETRY_AFTER_S))
            continue
        if is_over:
            parent.send({"sent": True})
            return
        is_over = bool(parent.receive(_SEND_EVERY_S))


if __name__ == "__main__":
    run_child(main)
