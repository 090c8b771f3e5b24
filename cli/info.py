"""`rollcast info`: compares runs in a table and a chart."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from rollcast.experiments.reports.aggregate import (
    aggregate,
    method_caveats,
    read_scales,
    returns_by_method,
    shared_environments,
)
from rollcast.experiments.reports.comparison import caveats, compare
from rollcast.experiments.reports.plots import plot_curves, plot_intervals
from rollcast.experiments.reports.studies import Study, find_studies
from rollcast.experiments.reports.tables import FORMATS, as_text
from rollcast.proto.text import printable
from rollcast.runtime.errors import RollcastError


def run(arguments: Namespace) -> int:
    folders = arguments.folders or ["runs"]
    studies = find_studies(folders)
    axis = "steps" if arguments.seconds is None else "seconds"
    rows = compare(studies, axis, arguments.steps or arguments.seconds)
    scales = read_scales(arguments.scales) if arguments.scales else None
    returns = returns_by_method(studies, rows, axis)
    notes = caveats(studies, rows, axis)
    if arguments.iqm:
        notes = [*_points_compared(studies, rows, axis), *method_caveats(returns), *notes]
        return _report_methods(aggregate(returns, scales), notes, arguments)
    print(FORMATS[arguments.format](rows))
    has_methods = len(shared_environments(returns)) > 1 and (scales or len(returns) > 1)
    if arguments.format == "table" and has_methods:
        print(f"\n{as_text(aggregate(returns, scales))}")
        notes += method_caveats(returns)
    if notes:
        print(printable(" ".join(notes)), file=sys.stderr)
    if arguments.plot or arguments.format == "table":
        chart = Path(arguments.plot or Path(folders[0], "curves.png")).expanduser()
        if plot_curves(studies, chart):
            print(printable(f"The curves are in {chart}"), file=sys.stderr)
    return 0


def _points_compared(studies: list[Study], rows: list[dict[str, Any]], axis: str) -> list[str]:
    """Return a note of the point at which each environment's runs are compared."""
    points = {x.env_id: row[axis] for x, row in zip(studies, rows, strict=True) if row[axis]}
    return [f"{env_id} is compared at {x:,.0f} {axis}." for env_id, x in points.items()]


def _report_methods(methods: list[dict[str, Any]], notes: list[str], arguments: Namespace) -> int:
    print(printable(" ".join(notes)), file=sys.stderr)
    if not methods:
        raise RollcastError(
            "There is no environment on which every method has a return. Give fewer folders."
        )
    print(FORMATS[arguments.format](methods))
    if arguments.plot:
        plot_intervals(methods, Path(arguments.plot).expanduser())
    return 0
