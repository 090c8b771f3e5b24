"""Formats rows as aligned text, CSV, JSON or LaTeX.

Text from a user is escaped, so that it cannot become a spreadsheet's formula, a LaTeX command or
a terminal's control sequence.
"""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

from rollcast.proto.text import printable

Rows = Sequence[dict[str, Any]]

_INTERVAL_SUFFIX = " ci95"
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
    }
)


def as_text(rows: Rows) -> str:
    table = _formatted_cells(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    numeric = _numeric_columns(rows)
    lines = []
    for cells in table:
        padded = [
            cell.rjust(width) if is_numeric else cell.ljust(width)
            for cell, width, is_numeric in zip(cells, widths, numeric, strict=True)
        ]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def as_latex(rows: Rows) -> str:
    header, *body = (
        " & ".join(cell.translate(_LATEX_ESCAPES) for cell in cells) + r" \\"
        for cells in _formatted_cells(rows)
    )
    alignment = "".join("r" if is_numeric else "l" for is_numeric in _numeric_columns(rows))
    return "\n".join(
        [rf"\begin{{tabular}}{{{alignment}}}", header, r"\hline", *body, r"\end{tabular}"]
    )


def as_csv(rows: Rows) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_csv_cell, rows[0]))
    for row in rows:
        writer.writerow(map(_csv_cell, row.values()))
    return text.getvalue().rstrip("\n")


def as_json(rows: Rows) -> str:
    return json.dumps(rows, indent=2)


FORMATS = {"table": as_text, "csv": as_csv, "json": as_json, "latex": as_latex}


def _csv_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
    return printable(f"'{value}" if is_formula else value)


def _shown_columns(rows: Rows) -> list[str]:
    """Return all the keys but those of intervals, which share a cell with their means."""
    return [key for key in rows[0] if not key.endswith(_INTERVAL_SUFFIX)]


def _numeric_columns(rows: Rows) -> list[bool]:
    return [not any(isinstance(row[key], str) for row in rows) for key in _shown_columns(rows)]


def _formatted_cells(rows: Rows) -> list[list[str]]:
    """Return the header, and then each row."""
    keys = _shown_columns(rows)
    body = [[_format(row[key], row.get(key + _INTERVAL_SUFFIX)) for key in keys] for row in rows]
    return [list(map(printable, keys)), *body]


def _format(value: Any, interval: float | None) -> str:
    if isinstance(value, float):
        numbers = [value] if interval is None else [value, interval]
        return " ± ".join(f"{number:,.{_decimals(value)}f}" for number in numbers)
    if isinstance(value, int):
        return f"{value:,}"
    return printable(" ".join(str(value or "").split()))


def _decimals(value: float) -> int:
    if abs(value) >= 10_000:
        return 0
    return 1 if abs(value) >= 10 else 3
