"""Reads Xilinx XRT's profile summary, finding sections and columns by their titles."""

from itertools import takewhile
from typing import Any

from rollcast.runtime.errors import RollcastError
from rollcast.runtime.user_files import Line, normalized_name, read_lines

_MAX_BYTES = 1 << 24
_TIMES = {"total_ms": "Total Time (ms)", "average_ms": "Average Time (ms)"}
_RATES = {
    "mb_per_s": "Transfer Rate (MB/s)",
    "percent_of_peak": "Average Bandwidth Utilization (%)",
}
# For each section: its title, its columns of text and its columns of numbers.
_SECTIONS: dict[str, tuple[str, dict[str, str], dict[str, str]]] = {
    "kernels": (
        "Kernel Execution",
        {"kernel": "Kernel"},
        {"count": "Number Of Enqueues", **_TIMES},
    ),
    "pcie": (
        "Data Transfer: Host to Global Memory",
        {"direction": "Transfer Type"},
        {
            "count": "Number Of Buffer Transfers",
            **_TIMES,
            "average_kb": "Average Buffer Size (KB)",
            **_RATES,
        },
    ),
    "ddr": (
        "Data Transfer: Kernels to Global Memory",
        {
            "port": "Compute Unit/Port Name",
            "memory": "Memory Resources",
            "direction": "Transfer Type",
        },
        {
            "count": "Number Of Transfers",
            "average_ns": "Average Latency (ns)",
            "average_kb": "Average Size (KB)",
            **_RATES,
        },
    ),
}
# XRT names a transfer by what the host, or the kernel, does to the device's memory.
_DIRECTIONS = {
    "pcie": {"write": "host to device", "read": "device to host"},
    "ddr": {"read": "memory to kernel", "write": "kernel to memory"},
}
_NEWER_NAMES = {
    _RATES["percent_of_peak"]: "Bandwidth Utilization With Respect To Ideal Port Configuration (%)"
}
_MARKUP = "title:", "section:", "column:", "entry:"
"""The prefixes of the lines in newer XRT releases' extra tables, which are skipped."""


def read_summary(file: str) -> dict[str, list[dict[str, Any]]]:
    """Return the rows of `kernels`, `pcie` and `ddr`. A figure that XRT did not have is None."""
    names = [
        name
        for title, texts, numbers in _SECTIONS.values()
        for name in (title, *texts.values(), *numbers.values())
    ]
    lines = read_lines(file, names, _MAX_BYTES)
    titles = {normalized_name(title): name for name, (title, _, _) in _SECTIONS.items()}
    summary: dict[str, list[dict[str, Any]]] = {name: [] for name in _SECTIONS}
    starts = [(n, titles[_title(line)]) for n, line in enumerate(lines) if _title(line) in titles]
    tables = [(name, list(takewhile(_is_in_a_table, lines[n + 1 :]))) for n, name in starts]
    if not any(table for _, table in tables):
        raise RollcastError(
            f"{file} has no table of an XRT profile summary, such as `Kernel Execution`. Give "
            "the summary.csv or profile_summary.csv that XRT wrote."
        )
    for name, table in tables:
        summary[name] += [_row(name, table[0], line) for line in table[1:]]
    return summary


def _title(line: Line) -> str:
    return normalized_name(line.cells[0]) if len(line.cells) == 1 else ""


def _is_in_a_table(line: Line) -> bool:
    return not (_title(line) or normalized_name(line.cells[0]).startswith(_MARKUP))


def _name_in(header: Line, name: str) -> str:
    """Return a column's name in the release of XRT that wrote this header."""
    newer = _NEWER_NAMES.get(name, name)
    return newer if header.count_of(newer) else name


def _row(section: str, header: Line, line: Line) -> dict[str, Any]:
    _, texts, numbers = _SECTIONS[section]
    names = {key: _name_in(header, name) for key, name in (texts | numbers).items()}
    columns = dict(zip(names, header.columns(list(names.values())), strict=True))
    line.check_width(len(header.cells))
    row: dict[str, Any] = {key: line.text(columns[key]) for key in texts}
    for key in numbers:
        is_absent = normalized_name(line.text(columns[key])) == "n/a"
        row[key] = None if is_absent else line.number_at(columns[key], names[key])
    if directions := _DIRECTIONS.get(section):
        if normalized_name(row["direction"]) not in directions:
            raise line.error(f"Transfer Type is {row['direction']!r:.40}. Write READ or WRITE.")
        row["direction"] = directions[normalized_name(row["direction"])]
    return row
