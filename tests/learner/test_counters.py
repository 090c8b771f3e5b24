"""A run's counters, and the limits on them."""

from rollcast.learner.counters import Episode, RunCounters


def test_a_target_needs_a_hundred_episodes_and_speed_leaves_out_the_first_round():
    counters = RunCounters()
    counters.add_round(100, [Episode(0, 9.0, 1, 0)] * 99, seconds=10)
    assert (counters.meets(5), counters.steps_per_second) == (False, None)
    counters.add_round(100, [Episode(0, 9.0, 1, 0)], seconds=12)
    assert (counters.meets(5), counters.steps_per_second) == (True, 50)
