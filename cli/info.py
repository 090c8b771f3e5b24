"""`rollcast info`: compares runs in a table and a chart."""

import sys
from argparse import Namespace
from pathlib import Path

from rollcast.experiments.reports.comparison import caveats, compare, find_studies
from rollcast.experiments.reports.plots import plot_curves
from rollcast.experiments.reports.tables import FORMATS
from rollcast.proto.text import printable


def run(arguments: Namespace) -> int:
    folders = arguments.folders or ["runs"]
    studies = find_studies(folders)
    axis = "steps" if arguments.seconds is None else "seconds"
    rows = compare(studies, axis, arguments.steps or arguments.seconds)
    print(FORMATS[arguments.format](rows))
    if notes := caveats(studies, rows, axis):
        print(*notes, file=sys.stderr)
    if arguments.plot or arguments.format == "table":
        chart = Path(arguments.plot or Path(folders[0], "curves.png")).expanduser()
        if plot_curves(studies, chart):
            print(printable(f"The curves are in {chart}"), file=sys.stderr)
    return 0
