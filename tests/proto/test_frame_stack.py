"""A ring of frames, against stacks that are built as lists."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollcast.proto.frame_stack import FrameRing


@given(st.integers(1, 5), st.lists(st.sets(st.integers(0, 2)), max_size=12))
def test_a_ring_holds_the_latest_frames_of_each_episode(depth, resets):
    def shown(stack):
        return stack if depth > 1 else stack[0]

    ring = FrameRing(np.arange(3), depth)
    stacks = [[env] * depth for env in range(3)]
    for t, was_reset in enumerate(resets, 1):
        ended = sorted(was_reset)
        if ended:
            finals = ring.stacks_after(np.full(len(ended), -1), ended)
            assert finals.tolist() == [shown([*stacks[env][1:], -1]) for env in ended]
        frame = [10 * t + env for env in range(3)]
        ring.push(np.array(frame), ended)
        stacks = [
            [new] * depth if env in ended else [*stacks[env][1:], new]
            for env, new in enumerate(frame)
        ]
        ring.stacks()[:] = -9  # a caller's array is its own
        assert ring.stacks().tolist() == list(map(shown, stacks))
