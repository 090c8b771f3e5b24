"""Prioritised sampling and its importance weights."""

import numpy as np
import pytest

from rollcast.accel.devices import load_backend
from rollcast.agents.data.priorities import Priorities


@pytest.mark.parametrize("fanout", [2, 3, 16])
def test_draws_follow_the_priorities_and_weights_undo_that(fanout):
    priorities = Priorities(load_backend().sum_tree(40, fanout), 0.5)
    rng = np.random.default_rng(0)
    priorities.insert(np.array([1, 7, 20, 39]), np.array([], int), np.array([1.0, -16, 9, 25]))
    priorities.update(np.array([20]), np.array([4.0]))
    priorities.insert(np.array([8]), np.array([39]), None)  # it takes the largest so far, 5
    batches = [priorities.sample(16, rng, 1) for _ in range(2000)]
    slots = np.concatenate([slots for slots, _ in batches])
    weights = np.concatenate([weights for _, weights in batches])
    drawn, counts = np.unique(slots, return_counts=True)
    assert drawn.tolist() == [1, 7, 8, 20]
    np.testing.assert_allclose(counts / len(slots), np.array([1, 4, 5, 2]) / 12, atol=0.005)
    np.testing.assert_allclose(np.bincount(slots, weights)[drawn], len(slots) / 12, rtol=0.04)
