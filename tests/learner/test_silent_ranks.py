"""Which ranks are blamed for a long wait."""

import pytest

from rollcast.learner.silent_ranks import find_silent


@pytest.mark.parametrize(
    ("waiting_in", "silent"),
    [
        pytest.param([9, -1, 9, 3], [1, 3], id="no notice, and an old one"),
        pytest.param([9, 8, -1], [2], id="a rank is held up in the call before"),
        pytest.param([9, 8, 9], [1], id="a rank hangs after a long wait of its own"),
        pytest.param([9, 10, 9], [], id="all are waiting"),
    ],
)
def test_the_ranks_that_are_not_waiting_are_the_silent_ones(waiting_in, silent):
    assert find_silent(waiting_in, call=9) == silent
