"""Follows a run's learning curve in `progress.csv`, thinned out to what a chart can show."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollcast.runtime.errors import RollcastError
from rollcast.runtime.progress import (
    RATING,
    RETURN,
    SECONDS,
    STEPS,
    ProgressReader,
    Row,
    team_columns,
)
from rollcast.runtime.run_files import PROGRESS

MAX_POINTS = 600

Point = list[float | None]
"""Steps, seconds and mean return. A value that the row lacks is None."""


class Curve:
    """Keeps every n-th row of `progress.csv`, and doubles n to stay within `max_points`."""

    def __init__(self, folder: Path, max_points: int) -> None:
        self._max_points = max_points
        self._reader = ProgressReader(folder / PROGRESS)
        self._clear()

    def update(self) -> None:
        with suppress(OSError, RollcastError):
            for row in self._reader.new_rows():
                self._add(row)
        if not self._reader.row_count:  # a resume has cut off every row
            self._clear()

    def points(self) -> list[Point]:
        """Return the kept rows, and always the latest."""
        return [[row.get(x) for x in (STEPS, SECONDS, RETURN)] for row in self._shown_rows()]

    def points_of(self, column: str) -> list[list[float]]:
        """Return the [steps, value] of each kept row that has the column."""
        rows = self._shown_rows()
        return [[row[STEPS], row[column]] for row in rows if column in row and STEPS in row]

    def game_curves(self) -> dict[str, Any]:
        """Return the points of each team's return, and of the rating in self-play."""
        teams = team_columns(self._latest.columns if self._latest else ())
        by_team = [[team, self.points_of(column)] for team, column in teams.items()]
        return {"teams": by_team if len(teams) > 1 else [], "rating": self.points_of(RATING)}

    def latest_metrics(self) -> dict[str, float]:
        return _finite_numbers(self._latest) if self._latest else {}

    def _shown_rows(self) -> list[dict[str, float]]:
        if self._latest and self._latest.number % self._stride:
            return [*self._points, _finite_numbers(self._latest)]
        return self._points

    def _clear(self) -> None:
        self._points: list[dict[str, float]] = []
        self._stride = 1
        self._latest: Row | None = None

    def _add(self, row: Row) -> None:
        if row.number == 0:
            self._clear()
        self._latest = row
        if row.number % self._stride == 0:
            self._points.append(_finite_numbers(row))
        if len(self._points) > self._max_points:
            self._points = self._points[::2]
            self._stride *= 2


def _finite_numbers(row: Row) -> dict[str, float]:
    numbers = {}
    for column, cell in row.by_column().items():
        with suppress(ValueError):
            if math.isfinite(float(cell)):
                numbers[column] = float(cell)
    return numbers
