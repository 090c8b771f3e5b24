"""Compares a compiled program's results with those of the torch code that it was recorded from."""

import numpy as np

_TOLERANCE = 0.05
"""As a share of the change. Adam's first step is about the sign of each gradient, so rounding
alone moves a few of them a long way."""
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
