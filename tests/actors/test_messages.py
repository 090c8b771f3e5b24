"""The messages between a rank and its actors."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollcast.actors.messages import Carry, Credit
from rollcast.proto.codec import DTYPES, decode, encode

LEAVES = st.tuples(st.sampled_from(list(DTYPES)), st.sampled_from([0, 1, 7, 9000]))


@given(st.lists(LEAVES, min_size=1, max_size=12))
def test_small_and_large_arrays_arrive_whole_and_in_order(leaves):
    frames = tuple(np.arange(2 * size).reshape(size, 2).T.astype(dtype) for dtype, size in leaves)
    sent = Credit(
        1,
        2,
        3,
        4,
        Carry(5, frames, np.zeros(2), {}),
        reset_options={"level": 2},
        agent_settings={"lr": 0.5},
    )
    received = Credit.from_message(decode(list(map(bytes, encode(sent.to_message({}, 0))))))
    assert (received.reset_options, received.agent_settings) == ({"level": 2}, {"lr": 0.5})
    assert received.carry.seq == 5
    for ours, theirs in zip(frames, received.carry.frames, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
