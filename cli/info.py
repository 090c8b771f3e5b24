"""`rollcast info`."""

import sys
from argparse import Namespace
from pathlib import Path

from rollcast.experiments.plots import plot_curves
from rollcast.experiments.reports import compare, find_studies
from rollcast.experiments.tables import FORMATS


def run(arguments: Namespace) -> int:
    folders = arguments.folders or ["runs"]
    studies, axis = find_studies(folders), "steps" if arguments.seconds is None else "seconds"
    rows = compare(studies, axis, at := arguments.steps or arguments.seconds)
    print(FORMATS[arguments.format](rows))
    if at and not all(row["runs"] for row in rows):
        print(f"A blank row has no run with a return at {at:,} {axis}.", file=sys.stderr)
    if arguments.plot or arguments.format == "table":
        picture = Path(arguments.plot or Path(folders[0], "curves.png")).expanduser()
        if plot_curves(studies, picture):
            print(f"The curves are in {picture}", file=sys.stderr)
    return 0
