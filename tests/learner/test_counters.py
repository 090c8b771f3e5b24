"""A run's counters, and the limits on them."""

from rollcast.learner.config import TrainingConfig
from rollcast.learner.counters import Episode, RunCounters


def test_a_target_needs_a_hundred_episodes_and_speed_leaves_out_the_first_round():
    counters = RunCounters()
    limits = TrainingConfig(target_return=5)
    counters.add_round(100, [Episode(0, 9.0, 1, 0)] * 99, seconds=10)
    assert (counters.reached(limits), counters.steps_per_second) == (None, None)
    counters.add_round(100, [Episode(0, 9.0, 1, 0)], seconds=12)
    assert (counters.reached(limits), counters.steps_per_second) == ("target_return", 50)
