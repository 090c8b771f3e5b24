"""Draws a run's `returns.png`.

It uses Pillow, since loading Matplotlib would take a fifth of the time of a short run.
"""

import math
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rollcast.learner.counters import RECENT_EPISODES
from rollcast.proto.text import printable

_MAX_POINTS = 2000
_COLOURS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd"),
    *("#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"),
)
_EPISODE_COLOUR = "#9cc4e0"
# Sizes are in the pixels of a drawing that is then halved, which smooths its lines.
_IMAGE_SIZE = 2200, 880
_PANEL_LEFTS = 190, 1200
_PANEL_WIDTH = 950
_PANEL_TOP = 140
_PANEL_BOTTOM = 760
_FONT_SIZE = 28


def trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    """Return the mean of the last `window` values at each index, or of all so far if fewer."""
    sums = np.concatenate([[0], np.cumsum(values)])
    ends = np.arange(1, len(sums))
    starts = np.maximum(0, ends - window)
    return (sums[ends] - sums[starts]) / (ends - starts)


def ticks_around(values: np.ndarray) -> np.ndarray:
    """Return a few evenly spaced round numbers, whose range holds all the finite `values`."""
    low, high = (values.min(), values.max()) if len(values) else (0, 1)
    if math.isclose(low, high, rel_tol=1e-5, abs_tol=1e-30):
        margin = max(1, abs(low) / 10)
        low -= margin
        high += margin
    least_gap = (high - low) / 7
    power = 10.0 ** math.floor(math.log10(least_gap))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least_gap)
    return gap * np.arange(math.floor(low / gap), math.ceil(high / gap) + 1)


def plot_returns(episodes: Path, title: str, out: Path) -> None:
    """Plot the returns in `episodes.csv` against steps, overall and for each actor."""
    lines = episodes.read_text().splitlines()[1:]
    table = np.loadtxt(lines, delimiter=",", ndmin=2) if lines else np.empty((0, 4))
    steps, returns, _, actors = table[np.abs(table[:, 1]) <= np.finfo(np.float32).max].T
    image = Image.new("RGB", _IMAGE_SIZE, "white")
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(_FONT_SIZE)
    draw.text((_IMAGE_SIZE[0] / 2, 40), printable(title).replace("\n", " "), "black", anchor="mm")
    ticks = ticks_around(steps), ticks_around(returns)
    overall = _Panel(draw, _PANEL_LEFTS[0], "Return, overall", *ticks)
    by_actor = _Panel(draw, _PANEL_LEFTS[1], "By actor", *ticks)
    overall.label_returns()

    shown = slice(None, None, max(1, len(steps) // _MAX_POINTS))
    overall.dots(steps[shown], returns[shown])
    overall.line(steps[shown], trailing_mean(returns, RECENT_EPISODES)[shown], _COLOURS[0])
    overall.legend(
        {"episodes": _EPISODE_COLOUR, f"mean of the last {RECENT_EPISODES}": _COLOURS[0]}
    )
    colours = dict(zip(np.unique(actors), cycle(_COLOURS)))
    for actor, colour in colours.items():
        rows = actors == actor
        smooth = trailing_mean(returns[rows], max(10, RECENT_EPISODES // len(colours)))
        by_actor.line(steps[rows][shown], smooth[shown], colour)
    if len(colours) <= len(_COLOURS):
        by_actor.legend({f"actor {actor:.0f}": colour for actor, colour in colours.items()})
    image.reduce(2).save(out, compress_level=3)


class _Panel:
    """One pair of axes, which run from the first of their ticks to the last."""

    def __init__(
        self,
        draw: ImageDraw.ImageDraw,
        left: int,
        title: str,
        x_ticks: np.ndarray,
        y_ticks: np.ndarray,
    ) -> None:
        self._draw = draw
        self._left = left
        self._right = left + _PANEL_WIDTH
        self._x_ticks = x_ticks
        self._y_ticks = y_ticks
        for tick, x in zip(x_ticks, self._across(x_ticks), strict=True):
            draw.line([x, _PANEL_TOP, x, _PANEL_BOTTOM], "#e6e6e6", 2)
            draw.text((x, _PANEL_BOTTOM + 12), _shortened(tick), "black", anchor="ma")
        for y in self._down(y_ticks):
            draw.line([left, y, self._right, y], "#e6e6e6", 2)
        draw.rectangle([left, _PANEL_TOP, self._right, _PANEL_BOTTOM], outline="black", width=2)
        middle = left + _PANEL_WIDTH / 2
        draw.text((middle, _PANEL_TOP - 12), title, "black", anchor="md")
        draw.text((middle, _PANEL_BOTTOM + 60), "Environment steps", "black", anchor="ma")

    def label_returns(self) -> None:
        for tick, y in zip(self._y_ticks, self._down(self._y_ticks), strict=True):
            self._draw.text((self._left - 12, y), f"{tick:.7g}", "black", anchor="rm")

    def dots(self, steps: np.ndarray, returns: np.ndarray) -> None:
        for x, y in zip(self._across(steps), self._down(returns), strict=True):
            self._draw.ellipse([x - 3, y - 3, x + 3, y + 3], _EPISODE_COLOUR)

    def line(self, steps: np.ndarray, returns: np.ndarray, colour: str) -> None:
        points = zip(self._across(steps), self._down(returns), strict=True)
        self._draw.line(list(points), colour, 4)

    def legend(self, colours: dict[str, str]) -> None:
        for row, (label, colour) in enumerate(reversed(colours.items()), start=1):
            y = _PANEL_BOTTOM - row * (_FONT_SIZE + 6)
            self._draw.line([self._right - 60, y, self._right - 20, y], colour, 6)
            self._draw.text((self._right - 72, y), label, "black", anchor="rm")

    def _across(self, steps: np.ndarray) -> list[float]:
        return np.interp(steps, self._x_ticks[[0, -1]], [self._left, self._right]).tolist()

    def _down(self, returns: np.ndarray) -> list[float]:
        return np.interp(returns, self._y_ticks[[0, -1]], [_PANEL_BOTTOM, _PANEL_TOP]).tolist()


def _shortened(steps: float) -> str:
    for unit, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if steps >= unit:
            return f"{steps / unit:g}{suffix}"
    return f"{steps:g}"
