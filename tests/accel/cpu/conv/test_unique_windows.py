"""The hash table that finds repeated windows, against NumPy's `unique`."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollcast.accel.cpu.conv.unique_windows import unique_windows


@given(st.integers(0, 2**32), st.integers(1, 60), st.integers(1, 9), st.sampled_from("BHifQ"))
def test_distinct_windows_are_each_kept_once(seed, count, area, dtype):
    rng = np.random.default_rng(seed)
    images = rng.integers(2, size=(count, 12)).astype(dtype)
    positions = rng.integers(12, size=(5, area), dtype=np.uint32)
    table, ids = unique_windows(images, positions)
    windows = images[:, positions]
    np.testing.assert_equal(table[ids], windows)
    assert len(table) == len(np.unique(windows.reshape(-1, area), axis=0))
