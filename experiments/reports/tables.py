"""Rows as aligned text, CSV, JSON or LaTeX. A user's text stays text in each."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

Rows = Sequence[dict[str, Any]]

_INTERVAL = " ci95"
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
    }
)


def as_text(rows: Rows) -> str:
    lines, numeric = _cells(rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if right else cell.ljust(width)
            for cell, width, right in zip(line, widths, numeric, strict=True)
        ).rstrip()
        for line in lines
    )


def as_latex(rows: Rows) -> str:
    lines, numeric = _cells(rows)
    header, *body = (" & ".join(cell.translate(_LATEX) for cell in line) + r" \\" for line in lines)
    columns = "".join("r" if right else "l" for right in numeric)
    return "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", header, r"\hline", *body, r"\end{tabular}"]
    )


def as_csv(rows: Rows) -> str:
    def inert(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(inert, x) for x in lines)
    return text.getvalue().rstrip("\n")


def as_json(rows: Rows) -> str:
    return json.dumps(rows, indent=2)


FORMATS = {"table": as_text, "csv": as_csv, "json": as_json, "latex": as_latex}


def _cells(rows: Rows) -> tuple[list[list[str]], list[bool]]:
    """Return the header and the rows, with each interval beside its mean, and which are numbers."""
    keys = [key for key in rows[0] if not key.endswith(_INTERVAL)]
    lines = [[_cell(row[key], row.get(key + _INTERVAL)) for key in keys] for row in rows]
    return [keys, *lines], [not any(isinstance(row[key], str) for row in rows) for key in keys]


def _cell(value: Any, interval: float | None) -> str:
    if isinstance(value, float):
        decimals = 0 if abs(value) >= 1e4 else 1 if abs(value) >= 10 else 3
        return " ± ".join(f"{x:,.{decimals}f}" for x in (value, interval) if x is not None)
    return f"{value:,}" if isinstance(value, int) else " ".join(str(value or "").split())
