"""Draws the learning curves of the runs that `marks.py` has kept."""

import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from support.mark_cases import Case

_COLUMNS = 4
_POINTS = 40


def plot_curves(runs: dict[Case, list[Path]], out: Path) -> None:
    """Give each case a panel, with a line for each seed's mean return in training."""
    rows = math.ceil(len(runs) / _COLUMNS)
    figure = Figure(figsize=(3 * _COLUMNS, 2.2 * rows), dpi=90, layout="constrained")
    for number, (case, folders) in enumerate(runs.items()):
        axes = figure.add_subplot(rows, _COLUMNS, number + 1)
        for folder in folders:
            episodes = np.loadtxt(
                folder / "episodes.csv", delimiter=",", skiprows=1, usecols=(0, 1), ndmin=2
            )
            part = (
                (episodes[:, 0] / episodes[:, 0].max() * _POINTS).astype(int).clip(max=_POINTS - 1)
            )
            means = np.array([episodes[part == n].mean(axis=0) for n in np.unique(part)])
            axes.plot(*means.T, color="C0", linewidth=1.2)
        if case.paper and case.paper.score == "return":
            axes.axhline(case.mark, color="0.4", linestyle="--", linewidth=1)
        axes.set_title(f"{case.agent} on {case.environment}", fontsize="medium")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
    figure.supxlabel("Environment steps")
    figure.supylabel("Mean return in training")
    figure.savefig(out)
