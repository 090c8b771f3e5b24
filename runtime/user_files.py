"""Reads the small files that users write, or bring from other programs."""

import csv
import io
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollcast.runtime.errors import RollcastError, nearest


def read_text(file: str | Path, max_bytes: int = 1 << 16) -> str:
    """Return a small UTF-8 file's text. Raise if it is unreadable, binary or too long."""
    try:
        with Path(file).expanduser().open(encoding="utf-8-sig", errors="replace") as stream:
            text = stream.read(max_bytes + 1)
    except OSError as error:
        raise RollcastError(f"Cannot read {file}: {error.strerror}. Check its path.") from None
    if len(text) > max_bytes or "\0" in text:
        raise RollcastError(
            f"{file} must be UTF-8 text of up to {max_bytes >> 10:,} KB. Save it as that."
        )
    return text


def normalized_name(name: str) -> str:
    """Return the name in lower case, with its spaces removed."""
    return "".join(name.casefold().split())


def read_object(file: str | Path, keys: list[str]) -> dict[str, Any]:
    """Read a JSON object, matching `keys` regardless of case and spaces. Other keys are kept."""
    known = {normalized_name(key): key for key in keys}

    def normalize(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for typed_key, value in pairs:
            if isinstance(value, str):
                value = value.strip()
            elif isinstance(value, float) and value.is_integer():
                value = int(value)
            key = known.get(normalized_name(typed_key), typed_key)
            if key in found and found[key] != value:
                raise RollcastError(f"{file}: {key} has two values. Keep one.")
            found[key] = value
        return found

    try:
        document = json.loads(read_text(file), object_pairs_hook=normalize)
    except (ValueError, RecursionError) as error:
        raise RollcastError(f"{file} is not valid JSON: {error}. Put that right.") from None
    if not isinstance(document, dict):
        raise RollcastError(f"{file} must hold one JSON object, with {', '.join(keys)}.")
    return document


def require(file: str | Path, document: dict[str, Any], key: str) -> Any:
    """Return `document[key]`, or raise an error that names the file and any similar key."""
    if key not in document:
        similar = nearest(key, document)
        raise RollcastError(
            f"{file} has no {key}. Add it{f', or respell {similar}' if similar else ''}."
        )
    return document[key]


class Line(NamedTuple):
    """A line of a CSV file. Its cells are stripped of spaces, and trailing empty ones dropped."""

    file: str
    number: int
    cells: list[str]

    def error(self, text: str) -> RollcastError:
        return RollcastError(f"{self.file}, line {self.number}: {text}")

    def column(self, name: str) -> int:
        """Return the index of the column called `name` in this header line."""
        matches = [
            n for n, cell in enumerate(self.cells) if normalized_name(cell) == normalized_name(name)
        ]
        if len(matches) != 1:
            raise self.error(
                f"there must be one column {name!r}, and there are {len(matches)}. Name it in this "
                "header, with commas between the cells."
            )
        return matches[0]

    def text(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def number_at(self, column: int, name: str) -> float:
        """Return a cell as a finite number of 0 or more. Errors call the cell `name`."""
        try:
            if 0 <= (value := float(self.text(column))) < math.inf:
                return value
        except ValueError:
            pass
        raise self.error(
            f"{name} is {self.text(column)!r:.40}. Write a number of 0 or more, such as 0.25."
        )


def read_lines(file: str, max_bytes: int = 1 << 16) -> Iterator[Line]:
    """Yield the lines of a CSV file that are not blank."""
    reader = csv.reader(io.StringIO(read_text(file, max_bytes)), skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Line(file, reader.line_num, cells)
    except csv.Error as error:
        raise Line(file, reader.line_num, []).error(f"{error}. Check its quotes.") from None
