"""Writes rows of metrics to `progress.csv` and to a TensorBoard file."""

import csv
import io
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from rollcast.runtime.files import write_atomically


class ProgressTable:
    """A CSV file that gains a column whenever a new metric appears."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._columns: list[str] = []

    def write(self, row: dict[str, float]) -> None:
        if new := [name for name in row if name not in self._columns]:
            self._widen(new)
        with self._path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    def _widen(self, new: list[str]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns + new)
        writer.writeheader()
        if self._columns:
            with self._path.open(newline="", encoding="utf-8") as file:
                writer.writerows(csv.DictReader(file))
        write_atomically(self._path, text.getvalue().encode())
        self._columns += new


class EventFile:
    def __init__(self, folder: Path) -> None:
        path = folder / f"events.out.tfevents.{time.time():.0f}.rollcast"
        self._records = RecordWriter(path.open("wb"))
        self._records.write(
            Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()
        )

    def write(self, row: dict[str, float], steps: int) -> None:
        event = Event(wall_time=time.time(), step=steps)
        for name, value in row.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._records.write(event.SerializeToString())
        self._records.flush()

    def close(self) -> None:
        self._records.close()
