"""Compares a compiled program's results with those of the torch code that it was recorded from."""

import numpy as np

_TOLERANCE = 0.05
"""The error allowed, as a share of the change. Rounding can flip a sign in Adam's first step."""
_ROUNDING = 1e-6


def agrees(found: np.ndarray, expected: np.ndarray, before: np.ndarray | float = 0.0) -> bool:
    """Return whether two arrays changed alike from `before`, up to rounding and a few near ties."""
    if expected.dtype.kind != "f":
        return bool(np.mean(found != expected) <= _TOLERANCE)
    is_finite = np.isfinite(expected)
    if not np.array_equal(is_finite, np.isfinite(found)):
        return False
    with np.errstate(all="ignore"):
        error, change, size = (
            np.linalg.norm(np.where(is_finite, x, 0).astype(np.float64).ravel())
            for x in (found - expected, np.nan_to_num(expected - before), expected)
        )
    return bool(error <= _TOLERANCE * change + _ROUNDING * (size + 1))
