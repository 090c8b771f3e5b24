"""Reads the small files that users write, or bring from other programs."""

import csv
import io
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollcast.runtime.errors import RollcastError, nearest


def read_text(file: str | Path, most_bytes: int = 1 << 16) -> str:
    try:
        with Path(file).expanduser().open(encoding="utf-8-sig", errors="replace") as stream:
            text = stream.read(most_bytes + 1)
    except OSError as error:
        raise RollcastError(f"Cannot read {file}: {error.strerror}. Check its path.") from None
    if len(text) > most_bytes or "\0" in text:
        raise RollcastError(
            f"{file} must be UTF-8 text of up to {most_bytes >> 10:,} KB. Save it as that."
        )
    return text


def normalized_name(name: str) -> str:
    """Return a name without its case or its spaces."""
    return "".join(name.casefold().split())


def read_object(file: str | Path, keys: list[str]) -> dict[str, Any]:
    """Read a JSON object with these keys in any case. Others are kept as they are."""
    known = {normalized_name(key): key for key in keys}

    def by_key(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for typed, value in pairs:
            value = value.strip() if isinstance(value, str) else value
            value = int(value) if isinstance(value, float) and value.is_integer() else value
            if (key := known.get(normalized_name(typed), typed)) in found and found[key] != value:
                raise RollcastError(f"{file}: {key} has two values. Keep one.")
            found[key] = value
        return found

    try:
        document = json.loads(read_text(file), object_pairs_hook=by_key)
    except (ValueError, RecursionError) as error:
        raise RollcastError(f"{file} is not valid JSON: {error}. Put that right.") from None
    if not isinstance(document, dict):
        raise RollcastError(f"{file} must hold one JSON object, with {', '.join(keys)}.")
    return document


def require(file: str | Path, document: dict[str, Any], key: str) -> Any:
    if key not in document:
        like = nearest(key, document)
        raise RollcastError(f"{file} has no {key}. Add it{f', or respell {like}' if like else ''}.")
    return document[key]


class Line(NamedTuple):
    """One of a CSV file's, without the spaces around its cells or any empty cells at its end."""

    file: str
    number: int
    cells: list[str]

    def error(self, text: str) -> RollcastError:
        return RollcastError(f"{self.file}, line {self.number}: {text}")

    def column(self, name: str) -> int:
        """For a header."""
        places = [
            n for n, cell in enumerate(self.cells) if normalized_name(cell) == normalized_name(name)
        ]
        if len(places) != 1:
            raise self.error(
                f"there must be one column {name!r}, and there are {len(places)}. Name it in this "
                "header, with commas between the cells."
            )
        return places[0]

    def text(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def amount(self, column: int, name: str) -> float:
        try:
            if 0 <= (value := float(self.text(column))) < math.inf:
                return value
        except ValueError:
            pass
        raise self.error(
            f"{name} is {self.text(column)!r:.40}. Write a number of 0 or more, such as 0.25."
        )


def read_lines(file: str, most_bytes: int = 1 << 16) -> Iterator[Line]:
    """Yield those of a CSV file that are not blank."""
    reader = csv.reader(io.StringIO(read_text(file, most_bytes)), skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Line(file, reader.line_num, cells)
    except csv.Error as error:
        raise Line(file, reader.line_num, []).error(f"{error}. Check its quotes.") from None
