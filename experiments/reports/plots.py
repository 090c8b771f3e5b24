"""Draws charts of a run's profile, and of several configurations' learning curves."""

import io
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from rollcast.experiments.reports.curves import ci95
from rollcast.experiments.reports.figures import load_matplotlib
from rollcast.experiments.reports.studies import AXES, Study
from rollcast.proto.text import printable
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import write_atomically
from rollcast.runtime.progress import RETURN

_MAX_LABELS = 40
"""The most lines that get a legend, since ten colours cannot tell more apart."""


def plot_curves(studies: Sequence[Study], out: Path) -> bool:
    """Plot each study's or team's mean return and its 95% interval. Return whether any has one."""
    lines = []
    for study in studies:
        by_team = [(study, f"{study.label}: {team}", x) for team, x in study.teams.items()]
        lines += by_team or [(study, study.label, RETURN)]
    labelled = len(lines) if len(lines) <= _MAX_LABELS else 0
    figure = _figure(11, 4.3 + 0.1 * labelled, layout="constrained")
    drawn = False
    for axes, axis in zip(figure.subplots(1, 2, sharey=True), AXES, strict=True):
        for number, (study, name, column) in enumerate(lines):
            curves = study.curves(axis, column)
            if not curves.count:
                continue
            start = max(curve.x[0] for curve in curves.healthy or curves.failed)
            x = np.linspace(start, max(start, curves.end), 200)
            returns = [curves.at(point) for point in x]
            drawn = True
            mean = np.array(list(map(fmean, returns)))
            error = np.array([ci95(values) or 0 for values in returns])
            label = printable(name).replace("$", r"\$") if axis == "steps" else None
            marker = "o" if x[0] == x[-1] else None  # a line through one point cannot be seen
            axes.plot(x, mean, color=f"C{number}", label=label, marker=marker)
            axes.fill_between(x, mean - error, mean + error, color=f"C{number}", alpha=0.15, lw=0)
        _format_axes(axes, axis)
    if drawn:
        figure.axes[0].set_ylabel("Mean return of the last 100 episodes")
        if labelled:
            figure.legend(loc="outside lower center", ncols=2, fontsize="small")
        _save(figure, out)
    return drawn


def plot_intervals(rows: Sequence[dict[str, Any]], out: Path) -> None:
    """Plot each method's interquartile mean, on a bar for its interval."""
    figure = _figure(6, 0.9 + 0.35 * len(rows), layout="constrained")
    axes = figure.subplots()
    for number, row in enumerate(rows):
        if row["low"] is not None:
            width = row["high"] - row["low"]
            axes.barh(number, width, 0.6, row["low"], color=f"C{number}", alpha=0.7)
        axes.vlines(row["iqm"], number - 0.3, number + 0.3, color="black")
    axes.set_yticks(range(len(rows)), [printable(row["method"]) for row in rows], parse_math=False)
    axes.invert_yaxis()
    axes.use_sticky_edges = False
    axes.set_xlabel("Interquartile mean of normalised returns")
    axes.grid(axis="x", alpha=0.25)
    _save(figure, out)


def plot_profile(shares: dict[str, dict[str, float]], title: str, out: Path) -> None:
    """Plot each role's stages as bars, with the waiting in grey."""
    figure = _figure(8, 1 + 0.32 * sum(map(len, shares.values())), layout="constrained")
    figure.suptitle(printable(title), parse_math=False)
    heights = [len(stages) + 0.5 for stages in shares.values()]
    panels = figure.subplots(len(shares), sharex=True, height_ratios=heights)
    for axes, (role, stages) in zip(panels, shares.items(), strict=True):
        colours = ["0.75" if stage.startswith("waiting") else "C0" for stage in stages]
        bars = axes.barh(list(stages), [100 * share for share in stages.values()], color=colours)
        axes.bar_label(bars, fmt="%.0f%%", padding=3)
        axes.set(ylabel=role, xlim=(0, 108))
        axes.invert_yaxis()
    figure.align_ylabels()
    panels[-1].set_xlabel("Share of the role's time")
    _save(figure, out)


def _figure(width: float, height: float, **options: Any) -> Any:
    return load_matplotlib().figure.Figure(figsize=(width, height), dpi=110, **options)


def _format_axes(axes: Any, axis: str) -> None:
    axes.set_xlabel("Environment steps" if axis == "steps" else "Seconds")
    if axis == "steps":
        axes.xaxis.set_major_formatter(load_matplotlib().ticker.EngFormatter(sep=""))
    axes.grid(alpha=0.25)


def _save(figure: Any, out: Path) -> None:
    """Write the chart in the format of the file's ending, whole or not at all."""
    data = io.BytesIO()
    try:
        # Many conferences refuse the default, Type 3.
        with load_matplotlib().rc_context({"pdf.fonttype": 42}):
            figure.savefig(data, format=out.suffix[1:] or "png")
    except ValueError as error:
        raise RollcastError(f"Cannot draw {out}: {error}. Give another name.") from None
    write_atomically(out if out.suffix else out.with_name(f"{out.name}.png"), data.getvalue())
