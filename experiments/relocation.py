"""Finds a user's files again, after their project folder has been moved or cloned.

Stored settings have absolute paths, so that a run can be moved on its own. `location.json` says
where the folder was when they were written, which shows where each file was in relation to it.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollcast.runtime.files import read_json, write_json

_LOCATION = "location.json"
_FORMAT = 1


def write_location(folder: Path) -> None:
    write_json(folder / _LOCATION, {"format": _FORMAT, "folder": str(folder.resolve())})


def relocated(stored: Any, folder: Path) -> Any:
    """Return nested settings from `folder`, with each path changed if its file has moved too."""
    now = folder.resolve()
    before = (read_json(folder / _LOCATION) or {}).get("folder")
    return stored if before == str(now) else _with_paths(stored, now, before)


def _with_paths(value: Any, now: Path, before: str | None) -> Any:
    if isinstance(value, dict):
        return {key: _with_paths(inner, now, before) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_paths(inner, now, before) for inner in value]
    if not (isinstance(value, str) and value.startswith("/")):
        return value
    file, separator, name = value.partition(".py:")
    path = Path(f"{file}.py" if separator else file)
    found = _moved_along(path, now, Path(before)) if before else _search_for(path, now)
    return f"{found}{separator and ':'}{name}" if found else value


def _moved_along(path: Path, now: Path, before: Path) -> Path | None:
    """Return where `path` is if it moved with the run, even if a copy's original remains."""
    shared = Path(os.path.commonpath([path, before]))
    levels = len(before.parts) - len(shared.parts)
    if shared == shared.parent or levels >= len(now.parts) - 1:  # it was in no project of the run's
        return None
    moved = [now, *now.parents][levels] / path.relative_to(shared)
    is_in_place = before.parts[len(shared.parts) :] == now.parts[len(now.parts) - levels :]
    return moved if _exists(moved) and (is_in_place or not _exists(path)) else None


def _search_for(path: Path, now: Path) -> Path | None:
    """Search the folders above the run for a missing Python file, by its path's longest end."""
    if path.suffix != ".py" or _exists(path):
        return None
    ends = (Path(*path.parts[start:]) for start in range(1, len(path.parts)))
    places = (folder / end for end in ends for folder in now.parents if _is_own(folder, now))
    return next((place for place in places if place.is_file()), None)


def _is_own(folder: Path, run: Path) -> bool:
    """Return whether the run's owner owns the folder, and strangers cannot plant code in it."""
    status = folder.stat()
    return status.st_uid == run.stat().st_uid and not status.st_mode & stat.S_IWOTH


def _exists(path: Path) -> bool:
    """Return whether a path exists, with False for text that is too long to be one."""
    with suppress(OSError, ValueError):
        return path.exists()
    return False
