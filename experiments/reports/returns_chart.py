"""Draws a run's `returns.png`."""

import io
import warnings
from pathlib import Path

import numpy as np

from rollcast.experiments.reports.figures import load_matplotlib
from rollcast.learner.counters import RECENT_EPISODES
from rollcast.proto.text import printable
from rollcast.runtime.files import write_atomically

_MAX_POINTS = 2000
_MAX_LABELLED_ACTORS = 10


def trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    """Return the mean of the last `window` values at each index, or of all so far if fewer."""
    sums = np.concatenate([[0], np.cumsum(values)])
    ends = np.arange(1, len(sums))
    starts = np.maximum(0, ends - window)
    return (sums[ends] - sums[starts]) / (ends - starts)


def plot_returns(episodes: Path, title: str, out: Path) -> None:
    """Plot the returns in `episodes.csv` against steps, overall and for each actor."""
    lines = episodes.read_text().splitlines()[1:]
    table = np.loadtxt(lines, delimiter=",", ndmin=2) if lines else np.empty((0, 4))
    steps, returns, _, actors = table[np.abs(table[:, 1]) <= np.finfo(np.float32).max].T
    write_atomically(out, draw_returns(steps, returns, actors, title))


def draw_returns(steps: np.ndarray, returns: np.ndarray, actors: np.ndarray, title: str) -> bytes:
    """Return the chart as a PNG. Each array has one value for each episode."""
    matplotlib = load_matplotlib()
    # A user's own style may need LaTeX, and a title may have characters that the font lacks.
    with matplotlib.style.context("default"), warnings.catch_warnings(action="ignore"):
        figure = matplotlib.figure.Figure(figsize=(10, 4), dpi=110)
        figure.suptitle(printable(title), parse_math=False)
        margins = {"left": 0.09, "right": 0.98, "top": 0.84, "bottom": 0.13, "wspace": 0.05}
        overall, by_actor = figure.subplots(1, 2, sharex=True, sharey=True, gridspec_kw=margins)
        shown = slice(None, None, max(1, len(steps) // _MAX_POINTS))
        overall.plot(steps[shown], returns[shown], ".", c="C0", ms=3, alpha=0.3, label="episodes")
        mean = trailing_mean(returns, RECENT_EPISODES)
        overall.plot(steps[shown], mean[shown], label=f"mean of the last {RECENT_EPISODES}")
        overall.legend(loc="lower right")
        numbers = np.unique(actors)
        for actor in numbers:
            own = actors == actor
            mean = trailing_mean(returns[own], max(10, RECENT_EPISODES // len(numbers)))
            by_actor.plot(steps[own][shown], mean[shown], label=f"actor {actor:.0f}")
        if 0 < len(numbers) <= _MAX_LABELLED_ACTORS:
            by_actor.legend(loc="lower right")
        for axes, name in (overall, "Return, overall"), (by_actor, "By actor"):
            axes.set(title=name, xlabel="Environment steps")
            axes.grid(alpha=0.25)
        overall.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
        png = io.BytesIO()
        figure.savefig(png, format="png", pil_kwargs={"compress_level": 3})
    return png.getvalue()
