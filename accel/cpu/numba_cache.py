"""Numba's options, and a cache that notices changes to the code that kernels share."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollcast.runtime.installation.jit import njit

# Only some fastmath flags are set, because NaN must propagate for the learner to detect it.
OPTIONS: dict[str, Any] = {
    "cache": True,
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "nsz", "reassoc"},
}
_SHARED_SOURCES = (
    "numba_cache.py",
    "scheduler.py",
    "conv/sparse.py",
    "conv/matmul.py",
    "conv/vectors.py",
)
_CHECKSUM = zlib.crc32(b"".join((Path(__file__).parent / x).read_bytes() for x in _SHARED_SOURCES))


def versioned(function: Any) -> Any:
    """Put the shared sources' checksum into the name under which Numba caches `function`.

    Numba copies a callee's code into its caller, but checks only the caller's file for changes.
    """
    function.__qualname__ += f"_{_CHECKSUM:08x}"
    return function


def compiled(signature: Any) -> Callable[[Any], Any]:
    """Like `njit`, for a cached function that calls code in one of the shared sources."""
    return lambda function: njit(signature, **OPTIONS)(versioned(function))
