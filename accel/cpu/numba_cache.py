"""Numba's options, and the files of shared code whose changes must renew the kernels' cache."""

from pathlib import Path
from typing import Any

SHARED_SOURCES = [
    Path(__file__).parent / f"{name}.py"
    for name in ("numba_cache", "scheduler", "conv/sparse", "conv/matmul", "conv/vectors")
]
# Only some fastmath flags are set, because NaN must propagate for the learner to detect it.
OPTIONS: dict[str, Any] = {
    "cache": True,
    "uses": SHARED_SOURCES,
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "nsz", "reassoc"},
}
