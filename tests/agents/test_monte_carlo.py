"""Returns accumulated across rollouts, against sums over whole episodes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_episodes import RandomEpisodes

from rollcast.agents.data.monte_carlo import ReturnAccumulator

seeds = st.integers(0, 2**32)


@given(seeds, st.integers(1, 5), st.booleans())
def test_kept_returns_are_whole_and_skip_episodes_that_a_fault_cut(
    seed, unroll, reward_ends_return
):
    source = RandomEpisodes(seed, 2, 1)
    accumulator = ReturnAccumulator()
    found = {}
    for turn in range(15):
        rollout = source.rollout(unroll)
        accumulator.add(
            rollout, {"action": rollout.recorded["action"].ravel()}, 0.9, reward_ends_return
        )
        if turn % 2 == 0:
            batch = accumulator.take_finished()
            assert not found.keys() & set(batch["action"])
            found |= dict(zip(batch["action"], batch["return"], strict=True))
    expected = {}
    for action, (episode, t) in source.steps.items():
        rewards = episode["rewards"][t:]
        whole = episode["end"] in ("terminated", "truncated")
        if reward_ends_return and any(rewards):
            rewards = rewards[: np.flatnonzero(rewards)[0] + 1]
            whole = True
        if whole:
            expected[action] = sum(0.9**k * float(reward) for k, reward in enumerate(rewards))
    assert found == pytest.approx(expected)
