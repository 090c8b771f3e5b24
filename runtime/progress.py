"""Reads `progress.csv`, a run's table of metrics, while the run writes it or afterwards.

A run appends rows to the file. It also rewrites the file when a new metric adds a column, and
cuts rows off the end when it resumes from a checkpoint. The header takes several lines if a
metric's name has a line break in it.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from rollcast.runtime.errors import RollcastError, not_utf8_error

# The columns that curves are drawn from.
STEPS = "time/total_timesteps"
SECONDS = "time/time_elapsed"
RETURN = "rollout/ep_rew_mean"
RATING = "self_play/rating"
_TEAM_RETURN = re.compile(r"teams/([\w-]+)/ep_rew_mean")


def team_return(team: str) -> str:
    """Return the column of a team's mean return."""
    return f"teams/{team}/ep_rew_mean"


def team_columns(columns: Iterable[str]) -> dict[str, str]:
    """Return those of the columns that have a team's return, by team."""
    return {match[1]: match[0] for match in map(_TEAM_RETURN.fullmatch, columns) if match}


class Row(NamedTuple):
    number: int
    """The row's index, from 0 after the header. Blank lines are not counted."""
    columns: list[str]
    cells: list[str]

    def by_column(self) -> dict[str, str]:
        return dict(zip(self.columns, self.cells, strict=False))


class ProgressReader:
    """Reads `progress.csv` incrementally, so that following a long run costs only its new rows."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._start_over()

    def _start_over(self) -> None:
        self.columns: list[str] = []
        self.row_count = 0
        self._bytes_read = 0
        self._first_line = b""
        self._last_line = b""

    def new_rows(self, *, include_unfinished: bool = False) -> Iterator[Row]:
        """Yield the rows that were added since the last call. A missing file has none.

        If the file was rewritten or cut back, the rows start again from number 0. A line that is
        not UTF-8 raises RollcastError, at every call.

        A last line with no line ending may be half written, so it is left for a later call. Set
        `include_unfinished` to read a file just once, since editors often save one that way.
        """
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            return
        with file:
            if not self._was_only_appended_to(file):
                self._start_over()
            file.seek(self._bytes_read)
            lines = self._read_lines(file, include_unfinished)
            try:
                for cells in csv.reader(lines, skipinitialspace=True):
                    if not self.columns:
                        self.columns = cells
                    elif cells:
                        self.row_count += 1
                        yield Row(self.row_count - 1, self.columns, cells)
            except csv.Error as error:
                raise RollcastError(
                    f"Cannot read {self._path}: {error}. Put back the file that Rollcast wrote."
                ) from None

    def _was_only_appended_to(self, file: BinaryIO) -> bool:
        """Check that the first and last lines that were read are still in their places."""
        first = file.read(len(self._first_line))
        file.seek(self._bytes_read - len(self._last_line))
        last = file.read(len(self._last_line))
        return first == self._first_line and last == self._last_line

    def _read_lines(self, file: BinaryIO, include_unfinished: bool) -> Iterator[str]:
        for line in file:
            if not (line.endswith(b"\n") or include_unfinished):
                return
            try:  # some spreadsheets end lines with CR
                parts = [part.decode("utf-8-sig") for part in line.splitlines(keepends=True)]
            except UnicodeDecodeError as error:
                raise not_utf8_error(self._path, error) from None
            self._first_line = self._first_line or line
            self._last_line = line
            self._bytes_read += len(line)
            yield from parts
