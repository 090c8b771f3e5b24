"""`returns.png`: the return against steps, over the whole run and for each actor."""

from pathlib import Path

import numpy as np

from rollcast.learner.tally import WINDOW

_MOST_POINTS = 2000
_MOST_NAMED_ACTORS = 10


def trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    sums = np.concatenate([[0], np.cumsum(values)])
    ends = np.arange(1, len(sums))
    starts = np.maximum(0, ends - window)
    return (sums[ends] - sums[starts]) / (ends - starts)


def plot_returns(episodes: Path, title: str, out: Path) -> None:
    from matplotlib.figure import Figure  # slow to load, so not before the run has ended
    from matplotlib.ticker import EngFormatter

    lines = episodes.read_text().splitlines()[1:]
    steps, returns, _, actors = (
        np.loadtxt(lines, delimiter=",", ndmin=2).T if lines else np.empty((4, 0))
    )
    figure = Figure(figsize=(10, 4), dpi=110)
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
        axes.set_xlabel("Environment steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
    figure.savefig(out)
