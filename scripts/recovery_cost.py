"""Times each workload with exact recovery and without, in turn. Use an idle machine."""

import argparse
import os
from statistics import median, quantiles

from support.runs import speed_of, table_row
from support.workloads import WORKLOADS


def main() -> None:
    names = [name for name, work in WORKLOADS.items() if not work.variant_of]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"of {', '.join(names)} (all), and overrides")
    parser.add_argument("--pairs", type=int, default=7, help="(7)")
    options = parser.parse_intermixed_args()
    overrides = [word for word in options.words if "=" in word]
    wanted = [word for word in options.words if "=" not in word] or names
    if set(wanted) - set(names) or options.pairs < 2:
        parser.error(f"choose from {', '.join(names)}, and at least 2 pairs")
    os.environ.pop("OPENBLAS_CORETYPE", None)
    table_row("Workload", "Speed with it over speed without", "Middle half of the pairs")
    table_row("---", "--:", "--:")
    for name in wanted:
        settings = [*WORKLOADS[name].settings, *overrides]
        ratios = []
        for pair in range(options.pairs):
            sides = {"with": settings, "without": [*settings, "environment.recovery_steps=0"]}
            speeds = {side: speed_of(sides[side]) for side in sorted(sides, reverse=pair % 2 == 1)}
            ratios.append(speeds["with"] / speeds["without"])
        low, _, high = quantiles(ratios, method="inclusive")
        table_row(f"`{name}`", f"{median(ratios):.3f}", f"{low:.3f} to {high:.3f}")


if __name__ == "__main__":
    main()
