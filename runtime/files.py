"""Writes that a crash cannot leave half done, and reads that check a format's version."""

import errno
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rollcast.runtime.errors import RollcastError

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
"""The errors of a full disk, a spent quota and a limit on a file's size."""


class WriteError(RollcastError, OSError):
    """A file could not be written."""

    def __str__(self) -> str:
        fix = "Free some space" if self.errno in NO_ROOM else "Check the path, and who may write it"
        return f"Cannot write {self.filename}: {self.strerror}. {fix}."


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError in this block into a WriteError that names `path`."""
    try:
        yield
    except OSError as error:
        raise WriteError(error.errno, error.strerror or str(error), str(path)) from None


def write_atomically(path: Path, data: bytes | Iterator[bytes]) -> None:
    """Replace the file, so that a crash leaves either the old content or all of the new."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.writelines(data if isinstance(data, Iterator) else [data])
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError:
            partial.unlink(missing_ok=True)  # it would keep a full disk full
            raise


def digest(*arrays: Any) -> str:
    """Return the SHA-256 of the arrays' bytes, in hex."""
    sha = hashlib.sha256()
    for array in arrays:
        sha.update(array.tobytes())
    return sha.hexdigest()


def write_json(path: Path, document: dict[str, Any]) -> None:
    write_atomically(path, f"{json.dumps(document, indent=2, allow_nan=False)}\n".encode())


def read_json(path: Path) -> dict[str, Any] | None:
    """Return the JSON object in the file, or None if the file is missing or holds no valid one."""
    with suppress(OSError, ValueError):
        document = json.loads(path.read_bytes())
        return document if isinstance(document, dict) else None
    return None


def read_tail(path: Path, size: int) -> str:
    """Return the last `size` bytes of the file as text, or "" if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - size))
        return file.read().decode(errors="replace")
    return ""


def append_whole(path: Path, text: str) -> None:
    """Append `text` to the file. On a full disk, leave the file as it was and raise WriteError."""
    with writing(path), path.open("ab", buffering=0) as file:
        end = file.tell()
        data = text.encode(errors="backslashreplace")
        if file.write(data) < len(data):
            file.truncate(end)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def check_format(path: Path, document: Any, known: int) -> None:
    """Raise if the document has no `format` number, or one that is newer than `known`."""
    found = document.get("format") if isinstance(document, dict) else None
    if not isinstance(found, int):
        raise RollcastError(f"{path} has no `format` number. Use the file that Rollcast wrote.")
    if found > known:
        raise RollcastError(
            f"{path} has format {found}, and this release reads up to {known}. Upgrade Rollcast."
        )
