"""Charts: a run's returns, its profile, and several configurations' learning curves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.experiments.reports.comparison import AXES, Study, curves_of, interval
from rollcast.learner.counters import WINDOW
from rollcast.runtime.errors import RollcastError

_MOST_POINTS = 2000
_MOST_NAMED_ACTORS = 10


def trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    sums = np.concatenate([[0], np.cumsum(values)])
    ends = np.arange(1, len(sums))
    starts = np.maximum(0, ends - window)
    return (sums[ends] - sums[starts]) / (ends - starts)


def plot_returns(episodes: Path, title: str, out: Path) -> None:
    """Over the whole run, and for each actor."""
    lines = episodes.read_text().splitlines()[1:]
    steps, returns, _, actors = (
        np.loadtxt(lines, delimiter=",", ndmin=2).T if lines else np.empty((4, 0))
    )
    figure = _figure(10, 4)
    figure.subplots_adjust(left=0.08, right=0.98, bottom=0.13, top=0.84, wspace=0.06)
    figure.suptitle(title, parse_math=False)
    overall, apart = figure.subplots(1, 2, sharex=True, sharey=True)
    shown = slice(None, None, max(1, len(steps) // _MOST_POINTS))
    overall.plot(steps[shown], returns[shown], ".", markersize=2, alpha=0.3, label="episodes")
    smooth = trailing_mean(returns, WINDOW)
    overall.plot(steps[shown], smooth[shown], color="C0", label=f"mean of the last {WINDOW}")
    overall.set(title="Overall", ylabel="Return")
    overall.legend(loc="lower right")

    names = np.unique(actors)
    for actor in names:
        own = actors == actor
        smooth = trailing_mean(returns[own], max(10, WINDOW // len(names)))
        apart.plot(steps[own][shown], smooth[shown], linewidth=1, label=f"actor {actor:.0f}")
    apart.set(title="By actor")
    if 0 < len(names) <= _MOST_NAMED_ACTORS:
        apart.legend(loc="lower right", ncols=2, fontsize="small")
    for axes in (overall, apart):
        _finish(axes, "steps")
    figure.savefig(out)


def plot_curves(studies: Sequence[Study], out: Path) -> bool:
    """Each configuration's mean and its interval. Return whether there was anything to draw."""
    figure = _figure(11, 4.5, layout="constrained")
    drawn = False
    for axes, axis in zip(figure.subplots(1, 2, sharey=True), AXES, strict=True):
        for number, study in enumerate(studies):
            if not (curves := curves_of(study, axis)):
                continue
            x = np.linspace(max(c[0, 0] for c in curves), min(c[0, -1] for c in curves), 200)
            y = np.array([np.interp(x, *curve) for curve in curves])
            drawn = True
            mean = y.mean(axis=0)
            half = np.array([interval(at.tolist()) or 0 for at in y.T])
            label = study.label.replace("$", r"\$") if axis == "steps" else None
            axes.plot(x, mean, color=f"C{number}", label=label)
            axes.fill_between(x, mean - half, mean + half, color=f"C{number}", alpha=0.15, lw=0)
        _finish(axes, axis)
    if drawn:
        figure.axes[0].set_ylabel("Mean return of the last 100 episodes")
        figure.legend(loc="outside lower center", ncols=2, fontsize="small")
        _save(figure, out)
    return drawn


def plot_profile(shares: dict[str, dict[str, float]], title: str, out: Path) -> None:
    figure = _figure(8, 1 + 0.32 * sum(map(len, shares.values())), layout="constrained")
    figure.suptitle(title)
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
    from matplotlib.figure import Figure  # slow to load, so not before a run has ended

    return Figure(figsize=(width, height), dpi=110, **options)


def _finish(axes: Any, axis: str) -> None:
    from matplotlib.ticker import EngFormatter

    axes.set_xlabel("Environment steps" if axis == "steps" else "Seconds")
    if axis == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)


def _save(figure: Any, out: Path) -> None:
    try:
        figure.savefig(out)
    except (OSError, ValueError) as error:
        raise RollcastError(f"Cannot write the chart {out}: {error}. Give another place.") from None
