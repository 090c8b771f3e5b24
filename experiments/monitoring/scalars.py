"""Writes rows of metrics to `progress.csv` and to a TensorBoard file."""

import csv
import io
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import append_whole, write_atomically


def cut_after(table: Path, steps: int) -> None:
    """Drop the rows whose first column is past `steps`, and any that a kill left half written."""
    with table.open("rb+") as file:
        end = len(file.readline())
        for number, line in enumerate(file, start=2):
            try:
                if (
                    not line.endswith(b"\n")
                    or float(line.split(b",")[0].strip(b'"\r\n') or 0) > steps
                ):
                    break
            except ValueError:
                raise RollcastError(
                    f"Line {number} of {table} does not begin with a step count and a comma. Put "
                    "back the file that Rollcast wrote, or move it away."
                ) from None
            end += len(line)
        file.truncate(end)


class ProgressTable:
    """A CSV file that gains a column whenever a new metric appears."""

    def __init__(self, path: Path, steps: int) -> None:
        """A file that is already there keeps its rows up to `steps`, where training goes on."""
        self._path = path
        self._columns: list[str] = []
        if path.exists():
            cut_after(path, steps)
            with path.open(newline="", encoding="utf-8-sig") as file:
                self._columns = next(csv.reader(file), [])

    def write(self, row: dict[str, float]) -> None:
        if new := [name for name in row if name not in self._columns]:
            self._widen(new)
        csv.DictWriter(text := io.StringIO(), self._columns).writerow(row)
        append_whole(self._path, text.getvalue())

    def _widen(self, new: list[str]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns + new)
        writer.writeheader()
        if self._columns:
            with self._path.open(newline="", encoding="utf-8-sig") as file:
                writer.writerows(csv.DictReader(file))
        write_atomically(self._path, text.getvalue().encode())
        self._columns += new


class EventFile:
    def __init__(self, folder: Path, steps: int) -> None:
        path = folder / f"events.out.tfevents.{time.time():.0f}.rollcast"
        self._records = RecordWriter(path.open("wb"))
        self._records.write(
            Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()
        )
        # TensorBoard then hides whatever earlier files say of later steps.
        start = SessionLog(status=SessionLog.START)
        self._records.write(
            Event(wall_time=time.time(), step=steps + 1, session_log=start).SerializeToString()
        )

    def write(self, row: dict[str, float], steps: int) -> None:
        event = Event(wall_time=time.time(), step=steps)
        for name, value in row.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._records.write(event.SerializeToString())
        self._records.flush()

    def close(self) -> None:
        self._records.close()
