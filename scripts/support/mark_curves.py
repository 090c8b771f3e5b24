"""Draws runs' learning curves against steps and minutes: mark_curves.py FILE.png [RUN...]

The points are kept in FILE.csv, with those that it had of other runs, so they outlive the folders.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from rollcast.experiments.run_folder import RunFolder

_POINTS = 30
_RUN = ["environment", "agent", "run"]


def curve_of(run: Path) -> pd.DataFrame:
    """Return the mean training return in each of equal stretches of steps."""
    config = RunFolder(run).read_config()
    episodes = pd.read_csv(run / "episodes.csv")[["steps", "return"]]
    curve = episodes.groupby(pd.cut(episodes.steps, _POINTS), observed=True).mean()
    progress = pd.read_csv(run / "progress.csv")
    seconds = np.interp(
        curve.steps, progress["time/total_timesteps"], progress["time/time_elapsed"]
    )
    names = config["environment"]["id"], config["agent"]["name"], "/".join(run.parts[-2:])
    curve = curve.assign(minutes=seconds / 60, **dict(zip(_RUN, names, strict=True)))
    return curve[[*_RUN, "steps", "minutes", "return"]].round(
        {"steps": 0, "minutes": 2, "return": 2}
    )


def plot_curves(runs: Sequence[Path], out: Path) -> None:
    """Give each environment a column of panels, and each agent a colour."""
    data = out.with_suffix(".csv")
    tables = [pd.read_csv(data)] if data.exists() else []
    by_run = {key: x for table in [*tables, *map(curve_of, runs)] for key, x in table.groupby(_RUN)}
    points = pd.concat(by_run.values())
    points.to_csv(data, index=False, float_format="%.10g")
    environments = sorted(set(points.environment))
    agents = sorted(set(points.agent))
    figure = Figure(figsize=(3.6 * len(environments), 5), dpi=90, layout="constrained")
    panels = figure.subplots(2, len(environments), squeeze=False)
    for (environment, agent, _), curve in by_run.items():
        for axes, x in zip(
            panels[:, environments.index(environment)], points.columns[3:5], strict=True
        ):
            axes.plot(curve[x], curve["return"], color=f"C{agents.index(agent)}", label=agent)
            axes.set(xlabel=x.capitalize(), title=environment if x == "steps" else "")
            axes.grid(visible=True, alpha=0.25)
    for axes in panels[0]:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.legend(handles={line.get_label(): line for line in axes.lines}.values())
    figure.supylabel("Mean return in training")
    figure.savefig(out)


if __name__ == "__main__":
    plot_curves(list(map(Path, sys.argv[2:])), Path(sys.argv[1]))
