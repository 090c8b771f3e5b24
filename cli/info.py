"""`rollcast info`: compares runs in a table and a chart."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from rollcast.experiments.reports.aggregate import aggregate, read_scales
from rollcast.experiments.reports.comparison import caveats, compare, find_studies
from rollcast.experiments.reports.plots import plot_curves, plot_intervals
from rollcast.experiments.reports.tables import FORMATS, as_text
from rollcast.proto.text import printable
from rollcast.runtime.errors import RollcastError


def run(arguments: Namespace) -> int:
    folders = arguments.folders or ["runs"]
    studies = find_studies(folders)
    axis = "steps" if arguments.seconds is None else "seconds"
    rows = compare(studies, axis, arguments.steps or arguments.seconds)
    scales = read_scales(arguments.scales) if arguments.scales else None
    if arguments.iqm:
        return _report_methods(aggregate(studies, rows, axis, scales), arguments)
    print(FORMATS[arguments.format](rows))
    methods = aggregate(studies, rows, axis, scales) if arguments.format == "table" else []
    if methods and methods[0]["environments"] > 1 and (scales or len(methods) > 1):
        print(f"\n{as_text(methods)}")
    if notes := caveats(studies, rows, axis):
        print(*notes, file=sys.stderr)
    if arguments.plot or arguments.format == "table":
        chart = Path(arguments.plot or Path(folders[0], "curves.png")).expanduser()
        if plot_curves(studies, chart):
            print(printable(f"The curves are in {chart}"), file=sys.stderr)
    return 0


def _report_methods(methods: list[dict[str, Any]], arguments: Namespace) -> int:
    if not methods:
        raise RollcastError(
            "There is no environment on which every method has a return. Give fewer folders."
        )
    print(FORMATS[arguments.format](methods))
    if arguments.plot:
        plot_intervals(methods, Path(arguments.plot).expanduser())
    return 0
