"""The hash table that finds repeated rows, against NumPy's `unique`."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollcast.accel.cpu.unique_rows import unique_rows


@given(st.integers(0, 2**32), st.integers(1, 300), st.integers(1, 9), st.sampled_from("Bif"))
def test_unique_rows_are_each_kept_once(seed, count, width, dtype):
    rows = np.random.default_rng(seed).integers(2, size=(count, width)).astype(dtype)
    table, ids = unique_rows(rows)
    np.testing.assert_equal(table[ids], rows)
    assert len(table) == len(np.unique(rows, axis=0))
