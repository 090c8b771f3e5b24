"""Writes that a crash cannot leave half done, and reads that check a format's version."""

import errno
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollcast.runtime.errors import RollcastError


def write_atomically(path: Path, data: bytes) -> None:
    """Leave either the old file or the whole new one."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, document: dict[str, Any]) -> None:
    write_atomically(path, f"{json.dumps(document, indent=2, allow_nan=False)}\n".encode())


def read_json(path: Path) -> dict[str, Any] | None:
    """For a file that may well not be there, or not be whole."""
    with suppress(OSError, ValueError):
        document = json.loads(path.read_bytes())
        return document if isinstance(document, dict) else None
    return None


def append_whole(path: Path, text: str) -> None:
    """Add all of `text` or, on a full disk, none of it."""
    with path.open("ab", buffering=0) as file:
        end = file.tell()
        data = text.encode(errors="replace")
        if file.write(data) < len(data):
            file.truncate(end)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def check_format(path: Path, document: Any, known: int) -> None:
    """Refuse a stored document that this release cannot be sure to read whole."""
    found = document.get("format") if isinstance(document, dict) else None
    if not isinstance(found, int):
        raise RollcastError(f"{path} has no `format` number. Use the file that Rollcast wrote.")
    if found > known:
        raise RollcastError(
            f"{path} has format {found}, and this release reads up to {known}. Upgrade Rollcast."
        )
