"""What a viewer reads from a run's folder: where it is, how it is, and its curves."""

import csv
import math
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollcast.proto.addresses import Address
from rollcast.runtime.run_files import PROGRESS, RETURN, SECONDS, STEPS, read_live, state_of

_MOST_POINTS = 600
_COLUMNS = STEPS, SECONDS, RETURN


def reachable(place: dict[str, Any]) -> Address | None:
    """Return the first of a process's addresses that means anything on this machine."""
    for address in map(Address.parse, place["addresses"]):
        here = place["host"] == socket.gethostname() and (not address.path or _exists(address.path))
        if here or not address.is_private:
            return address
    return None


def _exists(path: str) -> bool:
    with suppress(OSError):  # another user's
        return Path(path).exists()
    return False


class RunReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._curve = _Curve(folder / PROGRESS)

    def read(self) -> dict[str, Any]:
        live = read_live(self._folder) or {"servers": [], "ranks": []}
        return {
            "name": str(self._folder),
            "state": state_of(self._folder),
            "servers": live["servers"],
            "ranks": live["ranks"],
            **self._curve.read(),
        }


class _Curve:
    """Reads only what has been added, and keeps every so many rows, however long the run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._begin()

    def read(self) -> dict[str, Any]:
        with suppress(OSError), self._path.open("rb") as file:
            header = file.readline()
            file.seek(self._end - len(self._last_line))
            if header != self._header or file.read(len(self._last_line)) != self._last_line:
                self._begin(header)  # it has gained a column, or been cut back by a resume
                file.seek(self._end)
            for line in file:
                if line.endswith(b"\n"):
                    self._add(line)
        points = self._kept
        if (self._rows - 1) % self._stride:
            points = [*points, self._point(self._last_line)]
        last = self._numbers(self._last_line)
        return {
            "curve": points,
            "episodes": last.get("time/episodes"),
            "restarts": last.get("time/restarts"),
        }

    def _begin(self, header: bytes = b"") -> None:
        self._header = header
        self._names = _cells(header)
        self._end = len(header)
        self._last_line = b""
        self._rows = 0
        self._stride = 1
        self._kept: list[list[float | None]] = []

    def _add(self, line: bytes) -> None:
        if self._rows % self._stride == 0:
            self._kept.append(self._point(line))
        if len(self._kept) > _MOST_POINTS:
            self._kept = self._kept[::2]
            self._stride = 2 * self._stride
        self._rows = self._rows + 1
        self._end = self._end + len(line)
        self._last_line = line

    def _point(self, line: bytes) -> list[float | None]:
        return list(map(self._numbers(line).get, _COLUMNS))

    def _numbers(self, line: bytes) -> dict[str, float]:
        numbers = {}
        for name, cell in zip(self._names, _cells(line), strict=False):
            with suppress(ValueError):
                if math.isfinite(float(cell)):
                    numbers[name] = float(cell)
        return numbers


def _cells(line: bytes) -> list[str]:
    return next(csv.reader([line.decode("utf-8-sig", "replace")]), [])
