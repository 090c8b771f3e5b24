"""Loads Matplotlib, which is slow to import, only when a chart is drawn."""

import os
from typing import Any

from rollcast.runtime.ownership import owns_process


def load_matplotlib() -> Any:
    if owns_process():  # a notebook passes on its own backend, and one that is absent is an error
        os.environ.pop("MPLBACKEND", None)
    import matplotlib.figure
    import matplotlib.style
    import matplotlib.ticker

    return matplotlib
