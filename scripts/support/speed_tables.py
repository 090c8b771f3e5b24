"""Prints the benchmark's results as Markdown."""

import math
from operator import truediv
from statistics import median
from typing import Any

from support.runs import table_row
from support.workloads import WORKLOADS

START_UP = "start-up"
Row = dict[str, Any]
"""A workload's entry in the results file. `turns` has a list of timings for each side."""


def print_tables(rows: dict[str, Row]) -> None:
    timed = {name: rows[name] for name in WORKLOADS if name in rows}
    if timed:
        _print_speeds(timed)
    if limited := {name: row for name, row in timed.items() if "product_rate" in row}:
        _print_limits(limited)
    if START_UP in rows:
        _print_start_up(rows[START_UP])


def _values(row: Row, side: str, key: str = "speed") -> list[float]:
    return [turn[key] for turn in row["turns"].get(side, [])]


def _ratios(ours: list[float], theirs: list[float]) -> str:
    """Return the median ratio within a pair, and then the least and the greatest."""
    ratios = list(map(truediv, ours, theirs))
    return f"**{median(ratios):.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})"


def _print_speeds(rows: dict[str, Row]) -> None:
    sides = ["Default", "Served"]
    sides = [side for side in sides if any(side in row["turns"] for row in rows.values())]
    table_row("Workload", "Best peer", "Its steps a second", *sides, "Target")
    table_row("---", "---", *["--:"] * (2 + len(sides)))
    for name, row in rows.items():
        theirs = _values(row, "Peer")
        cells = [
            f"{median(ours):,.0f}, {_ratios(ours, theirs)}" if ours else ""
            for ours in (_values(row, side) for side in sides)
        ]
        work = WORKLOADS[name]
        peer = [row["peer"], f"{median(theirs):,.0f}"]
        if work.variant_of:
            peer[0] = f"`{work.variant_of}` itself"
        table_row(f"`{name}`", *peer, *cells, " / ".join(f"{x:g}x" for x in work.targets))
    print()


def _print_limits(rows: dict[str, Row]) -> None:
    rate = max(row["product_rate"] for row in rows.values())
    shares = "Of the product rate", "Of the environments' rate"
    table_row("Workload", "`auto` chose", *shares, "Peak MB, peer / default / served")
    table_row("---", "---", *["--:"] * 3)
    for name, row in rows.items():
        speed = median(_values(row, "Default"))
        limits = row["flop_per_step"] and rate / row["flop_per_step"], row["environment_limit"]
        cells = [f"{speed / limit:.0%}" if limit else "" for limit in limits]
        samples = (_values(row, side, "megabytes") for side in ("Peer", "Default", "Served"))
        peaks = " / ".join(f"{max(megabytes):,.0f}" for megabytes in samples if megabytes)
        table_row(f"`{name}`", row["envs"], *cells, peaks)
    print(f"\nA large matrix product reaches {rate / 1e9:.0f} GFLOP/s on all cores.\n")


def _print_start_up(row: Row) -> None:
    theirs = row["seconds"]["Peer"]
    table_row("From the command to a solved CartPole", "Seconds", "Of the peer's time")
    table_row("---", "--:", "--:")
    for side, seconds in row["seconds"].items():
        if side == "Peer":
            table_row(row["peer"], f"{median(seconds):.1f}", "")
        elif misses := seconds.count(math.inf):
            table_row(
                side, f"{median(seconds):.1f}", f"{misses} of {len(seconds)} fell short of 475"
            )
        else:
            table_row(side, f"{median(seconds):.1f}", _ratios(seconds, theirs))
