"""Follows a run's learning curve in `progress.csv`, thinned out to what a chart can show."""

import csv
import math
from contextlib import suppress
from pathlib import Path

from rollcast.runtime.progress import RETURN, SECONDS, STEPS, ProgressReader, Row
from rollcast.runtime.run_files import PROGRESS

_MAX_POINTS = 600

Point = list[float | None]
"""Steps, seconds and mean return. A value that the row lacks is None."""


class Curve:
    """Keeps every n-th row of `progress.csv`, and doubles n to stay within `_MAX_POINTS`."""

    def __init__(self, folder: Path) -> None:
        self._reader = ProgressReader(folder / PROGRESS)
        self._clear()

    def update(self) -> None:
        with suppress(OSError, csv.Error):
            for row in self._reader.new_rows():
                self._add(row)
        if not self._reader.row_count:  # a resume has cut off every row
            self._clear()

    def points(self) -> list[Point]:
        """Return the kept rows, and always the latest."""
        if self._latest and self._latest.number % self._stride:
            return [*self._points, _point(self._latest)]
        return list(self._points)

    def latest_metrics(self) -> dict[str, float]:
        return _finite_numbers(self._latest) if self._latest else {}

    def _clear(self) -> None:
        self._points: list[Point] = []
        self._stride = 1
        self._latest: Row | None = None

    def _add(self, row: Row) -> None:
        if row.number == 0:
            self._clear()
        self._latest = row
        if row.number % self._stride == 0:
            self._points.append(_point(row))
        if len(self._points) > _MAX_POINTS:
            self._points = self._points[::2]
            self._stride *= 2


def _point(row: Row) -> Point:
    numbers = _finite_numbers(row)
    return [numbers.get(column) for column in (STEPS, SECONDS, RETURN)]


def _finite_numbers(row: Row) -> dict[str, float]:
    numbers = {}
    for column, cell in row.by_column().items():
        with suppress(ValueError):
            if math.isfinite(float(cell)):
                numbers[column] = float(cell)
    return numbers
