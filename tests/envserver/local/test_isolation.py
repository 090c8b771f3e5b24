"""Environments that each have a process of their own."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from rollouts import recipe

from rollcast.envserver.local.factory import make_group


@pytest.mark.subprocess
@pytest.mark.parametrize(
    "plain", [recipe("Counter"), recipe("Recall", masked="info")], ids=["unmasked", "masked"]
)
def test_an_isolated_group_steps_as_a_plain_one_does(plain):
    with closing(make_group(replace(plain, isolate=True), 2)) as isolated:
        local = make_group(plain, 2)
        observation = isolated.reset([3, 4])
        np.testing.assert_equal(observation, local.reset([3, 4]))
        assert isolated.description == local.description
        for _ in range(12):
            masked = local.description.masked
            action = observation[-1].argmax(axis=1) if masked else np.zeros(2, np.int64)
            step = isolated.step((action,))
            expected = local.step((action,))
            np.testing.assert_equal(step[:6], expected[:6])
            np.testing.assert_equal(step.episodes, expected.episodes)
            observation = step.observation
        np.testing.assert_equal(tuple(isolated.look([1])[0]), tuple(local.look([1])[0]))
