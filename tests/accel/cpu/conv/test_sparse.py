"""The product that skips zeros, against NumPy's."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollcast.accel.cpu.conv.sparse import PANEL, add_sparse_product, empty_lists, list_nonzeros


def product(a, rows, b, out):
    nonzeros = empty_lists(*a.shape)
    list_nonzeros(a, nonzeros)
    add_sparse_product(a, nonzeros, rows, b, out)


@given(st.integers(0, 2**32), st.integers(1, 70), st.integers(1, 3), st.sampled_from([0, 0.3, 1]))
def test_the_chosen_rows_product_is_added_in_whole_panels(seed, inner, panels, density):
    rng = np.random.default_rng(seed)
    a = (rng.integers(1, 9, (5, inner)) * (rng.random((5, inner)) < density)).astype("f4")
    b = rng.integers(-9, 9, (inner, panels * PANEL + 7)).astype("f4")
    out = rng.integers(-9, 9, (9, b.shape[1])).astype("f4")
    rows = rng.integers(5, size=8, dtype=np.int32)
    expected = out.copy()
    expected[:8, :-7] += a[rows] @ b[:, :-7]
    product(a, rows, b, out)
    np.testing.assert_equal(out, expected)


def test_nan_is_not_skipped():
    out = np.zeros((1, PANEL), "f4")
    product(np.array([[0, np.nan]], "f4"), np.zeros(1, "i4"), np.ones((2, PANEL), "f4"), out)
    assert np.isnan(out).all()
