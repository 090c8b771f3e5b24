"""Reads the small files that users write, or bring from other programs."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rollcast.runtime.errors import RollcastError, nearest, not_utf8_error

_DECIMAL = re.compile(r"[+-]?\d*(?P<mark>[.,])\d+([eE][+-]?\d+)?")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[.,])\d{3}")
"""A number such as 1,234 or 1.234, whose meaning depends on the country."""
_NUMBER = re.compile(r"[+-]?[.,]?\d[\d.,eE+-]*")
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)
_DELIMITERS = "\t;,"
"""The CSV delimiters, in order of preference. The comma is last, since a name may have one."""
_SNIFFED_CHARACTERS = 2000


def read_text(file: str | Path, max_bytes: int = 1 << 16) -> str:
    """Return a small UTF-8 file's text. Raise if it is unreadable, binary or too long."""
    try:
        with Path(file).expanduser().open(encoding="utf-8-sig") as stream:
            text = stream.read(max_bytes + 1)
    except OSError as error:
        raise RollcastError(f"Cannot read {file}: {error.strerror}. Check its path.") from None
    except UnicodeDecodeError as error:
        raise not_utf8_error(file, error) from None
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
            key = known.get(normalized_name(typed_key), typed_key)
            if key in found and found[key] != value:
                raise RollcastError(f"{file}: {key} has two values. Keep one.")
            found[key] = value
        return found

    try:
        document = json.loads(read_text(file), object_pairs_hook=normalize, parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise RollcastError(f"{file} is not valid JSON: {error}. Put that right.") from None
    if not isinstance(document, dict):
        raise RollcastError(f"{file} must hold one JSON object, with {', '.join(keys)}.")
    return document


def _number(text: str) -> float:
    """Parse a JSON decimal, and return an int if it is whole, as 64.0 is."""
    value = float(text)
    return int(value) if value.is_integer() else value


def require(
    file: str | Path, document: dict[str, Any], needed: list[str], optional: Iterable[str] = ()
) -> None:
    """Raise an error that names every needed key that is missing, and any likely misspelling."""
    if missing := [key for key in needed if key not in document]:
        unknown = document.keys() - {*needed, *optional}
        similar = sorted({match for key in missing if (match := nearest(key, unknown))})
        respell = f", or respell {', '.join(similar)}" if similar else ""
        them = "them" if len(missing) > 1 else "it"
        raise RollcastError(f"{file} has no {', '.join(missing)}. Add {them}{respell}.")


class Line(NamedTuple):
    """A line of a CSV file. Its cells are stripped of spaces, and trailing empty ones dropped."""

    file: str
    number: int
    cells: list[str]
    decimal_mark: str = ""
    """The point or comma that the file uses in decimals, or "" if the file does not show which."""

    def error(self, text: str) -> RollcastError:
        return RollcastError(f"{self.file}, line {self.number}: {text}")

    def count_of(self, name: str) -> int:
        """Return how many cells hold `name`, regardless of case and spaces."""
        return list(map(normalized_name, self.cells)).count(normalized_name(name))

    def columns(self, names: list[str]) -> list[int]:
        """Return the index of each named column in this header line. Errors name all that fail."""
        if missing := [repr(name) for name in names if not self.count_of(name)]:
            raise self.error(
                f"there is no column {', '.join(missing)}. Name each in this header, with commas, "
                "semicolons or tabs between the cells."
            )
        if repeated := [repr(name) for name in names if self.count_of(name) > 1]:
            raise self.error(f"there is more than one column {', '.join(repeated)}. Keep one.")
        titles = list(map(normalized_name, self.cells))
        return [titles.index(normalized_name(name)) for name in names]

    def check_width(self, width: int) -> None:
        """Raise if there are more than `width` cells, as when a comma has split a number."""
        if len(self.cells) > width:
            raise self.error(
                "it has more cells than its header. Write decimals with a point, and no separator "
                "between thousands."
            )

    def text(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def number_at(self, column: int, name: str, signed: bool = False) -> float:
        """Return a cell as a finite number, of 0 or more unless `signed`. Errors call it `name`."""
        text = self.text(column)
        if (ambiguous := _AMBIGUOUS.fullmatch(text)) and ambiguous["mark"] != self.decimal_mark:
            raise self.error(
                f"{name} is {text!r}, which could be in thousands or a decimal. Write "
                f"{text.replace(ambiguous['mark'], '')} or {text}0."
            )
        with suppress(ValueError):
            if math.isfinite(value := float(text.replace(",", "."))) and (signed or value >= 0):
                return value
        wanted = "a number" if signed else "a number of 0 or more"
        raise self.error(
            f"{name} is {text!r:.40}. Write {wanted}, such as 0.25, "
            "with no unit and no separator between thousands."
        )


def read_table(file: str, names: list[str]) -> tuple[Line, list[int], list[Line]]:
    """Return a table's header, the indices of the named columns, and its rows.

    Any title above the header is skipped, as is a spreadsheet's row of totals or averages.
    """
    lines = read_lines(file, names)
    start = max(range(len(lines)), key=lambda n: sum(map(lines[n].count_of, names)), default=0)
    rows = [row for row in lines[start + 1 :] if not any(map(_SUMMARY.fullmatch, row.cells))]
    if not rows:
        raise RollcastError(
            f"{file} has no rows. Give a header with {', '.join(names)}, and the rows under it."
        )
    header = lines[start]
    columns = header.columns(names)
    for title in lines[:start]:
        numbers = [column for column in columns if _NUMBER.fullmatch(title.text(column))]
        if len(numbers) > len(columns) / 2:
            raise title.error("this row is above the header. Move it below, or delete it.")
    return header, columns, rows


def read_lines(file: str, names: list[str], max_bytes: int = 1 << 16) -> list[Line]:
    """Return the lines of a CSV file that are not blank. `names` help to find its header."""
    text = read_text(file, max_bytes)
    wanted = set(map(normalized_name, names))

    def names_in(line: str) -> int:
        return len(wanted.intersection(map(normalized_name, re.split(f'[{_DELIMITERS}"]', line))))

    # Only the header is sniffed, since titles and decimal commas would mislead the sniffer.
    header = max(text.split("\n"), key=names_in)
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        delimiter = sniffer.sniff(header[:_SNIFFED_CHARACTERS], _DELIMITERS).delimiter
    except csv.Error:
        raise RollcastError(
            f"{file} has no table. Give one with a header, and with commas, semicolons or tabs "
            "between the cells."
        ) from None
    lines = list(_split(file, text, delimiter))
    mark = _decimal_mark(lines, delimiter)
    return [line._replace(decimal_mark=mark) for line in lines]


def _split(file: str, text: str, delimiter: str) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Line(file, reader.line_num, cells)
    except csv.Error as error:
        raise Line(file, reader.line_num, []).error(f"{error}. Check its quotes.") from None


def _decimal_mark(lines: list[Line], delimiter: str) -> str:
    """Return the point or comma that the unambiguous decimals use, or "" if that is unclear."""
    marks = {
        decimal["mark"]
        for line in lines
        for cell in line.cells
        if (decimal := _DECIMAL.fullmatch(cell)) and not _AMBIGUOUS.fullmatch(cell)
    }
    if not marks and delimiter == ",":
        return "."
    return marks.pop() if len(marks) == 1 else ""
