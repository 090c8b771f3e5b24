"""Writes rows of metrics to `progress.csv` and to a TensorBoard file."""

import csv
import io
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import append_whole, write_atomically, writing
from rollcast.runtime.progress import ProgressReader


def drop_rows_after(table: Path, steps: int) -> None:
    """Drop a CSV file's rows whose first cell is past `steps`, and a half-written last row."""
    with table.open("rb+") as file:
        header = file.readline()
        while header.count(b'"') % 2 and (rest := file.readline()):  # a line break in a name
            header += rest
        end = len(header)
        for number, line in enumerate(file, start=header.count(b"\n") + 1):
            if not line.endswith(b"\n"):
                break
            first_cell = line.split(b",")[0].strip(b'"\r\n')
            try:
                row_steps = float(first_cell or 0)
            except ValueError:
                raise RollcastError(
                    f"Line {number} of {table} does not begin with a step count and a comma. Put "
                    "back the file that Rollcast wrote, or move it away."
                ) from None
            if row_steps > steps:
                break
            end += len(line)
        file.truncate(end)


class ProgressTable:
    """Writes `progress.csv`, which gains a column whenever a new metric appears."""

    def __init__(self, path: Path, steps: int) -> None:
        """Open the table. An existing file keeps its rows up to `steps`, where training resumes."""
        self._path = path
        reader = ProgressReader(path)
        for _ in reader.new_rows(include_unfinished=True):
            pass  # a file that could not be rewritten later is refused now
        self._columns = reader.columns
        if path.exists():
            drop_rows_after(path, steps)

    def write(self, row: dict[str, float]) -> None:
        if new_columns := [name for name in row if name not in self._columns]:
            self._add_columns(new_columns)
        text = io.StringIO()
        csv.DictWriter(text, self._columns).writerow(row)
        append_whole(self._path, text.getvalue())

    def _add_columns(self, new_columns: list[str]) -> None:
        """Rewrite the file with a wider header, and empty cells in the earlier rows."""
        columns = self._columns + new_columns
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(columns)
        for row in ProgressReader(self._path).new_rows(include_unfinished=True):
            writer.writerow(row.cells + [""] * (len(columns) - len(row.cells)))
        write_atomically(self._path, text.getvalue().encode())
        self._columns = columns


class EventFile:
    """Writes a TensorBoard event file. Each start or resume of a run has its own.

    TensorBoard's `EventFileWriter` would write on a thread, which a full disk ends for good.
    """

    def __init__(self, folder: Path, steps: int) -> None:
        # Finer than seconds, or a quick resume would write over the previous start's file.
        path = folder / f"events.out.tfevents.{time.time():.6f}.rollcast"
        with writing(path):
            self._records = RecordWriter(path.open("wb"))
        self._write(Event(file_version="brain.Event:2"))
        # This event makes TensorBoard hide what earlier files hold for steps after `steps`.
        self._write(Event(step=steps + 1, session_log=SessionLog(status=SessionLog.START)))

    def write(self, row: dict[str, float], steps: int) -> None:
        event = Event(step=steps)
        for name, value in row.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._write(event)
        self._records.flush()

    def close(self) -> None:
        self._records.close()

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self._records.write(event.SerializeToString())
