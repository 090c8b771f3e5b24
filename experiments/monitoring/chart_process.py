"""Draws a run's `returns.png` in a child, so that the run need not wait for Matplotlib to load.

The child loads it on idle cores while the run trains, and draws while the run shuts down. If it is
not ready by then, or fails, the run draws the chart itself.
"""

import logging
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollcast.runtime.children import Child, stop_children
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import Channel, run_child

_DRAWING_S = 30.0
log = logging.getLogger(__name__)


class ReturnsChart:
    def __init__(self, folder: Path, in_child: bool) -> None:
        self._folder = folder.absolute()
        self._title: str | None = None
        self._is_drawing = False
        spec = {"folder": str(self._folder)}
        self._child = Child("The chart", __name__, spec, log=Path(os.devnull)) if in_child else None

    def draw(self, title: str) -> None:
        """Begin to draw the episodes that have been logged. `close` waits for the chart."""
        self._title = title
        if self._child and _has_answered(self._child, timeout_s=0):
            self._child.channel.send({"title": title})
            self._is_drawing = True

    def close(self) -> None:
        is_drawn = False
        if self._child:
            is_drawn = self._is_drawing and _has_answered(self._child, _DRAWING_S)
            stop_children([self._child], grace_s=0)
        if self._title is not None and not is_drawn:
            try:
                _plot(self._folder, self._title)
            except Exception as error:  # the run is saved, and a chart must not fail it
                log.warning("There is no returns.png. %s", error)


def _has_answered(child: Child, timeout_s: float) -> bool:
    with suppress(RollcastError):
        return child.report(timeout_s) is not None
    return False


def _plot(folder: Path, title: str) -> None:
    from rollcast.experiments.reports.returns_chart import plot_returns

    plot_returns(folder / "episodes.csv", title, folder / "returns.png")


def _load_matplotlib() -> None:
    os.nice(19)  # on Linux it is only this thread's, so the real chart is drawn at full speed
    import numpy as np

    from rollcast.experiments.reports.returns_chart import draw_returns

    draw_returns(np.zeros(1), np.zeros(1), np.zeros(1), "A first chart loads the fonts")


def main(spec: dict[str, Any], parent: Channel) -> None:
    loading = threading.Thread(target=_load_matplotlib, daemon=True)
    loading.start()
    loading.join()
    parent.send({"is_ready": True})
    _plot(Path(spec["folder"]), parent.receive(None)["title"])
    parent.send({"is_drawn": True})


if __name__ == "__main__":
    run_child(main)
