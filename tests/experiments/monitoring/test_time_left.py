"""The estimate of the time left, in a run's status line."""

import pytest

from rollcast.experiments.monitoring.display import progress_line
from rollcast.learner.config import TrainingConfig
from rollcast.learner.counters import Episode, RunCounters


@pytest.mark.parametrize(
    ("limits", "left"),
    [
        ({"seconds": 100}, "0:01:10"),
        ({"steps": 600}, "0:00:40"),
        ({"episodes": 4}, "0:00:20"),
        ({"steps": 600, "seconds": 40}, "0:00:10"),
        ({"seconds": 25}, "0:00:00"),
    ],
)
def test_the_time_left_is_that_to_the_nearest_limit(limits, left):
    counters = RunCounters()
    episodes = [Episode(0, 1.0, 1, 0)]
    counters.add_round(100, episodes, seconds=20)
    counters.add_round(100, episodes, seconds=30)
    assert progress_line(counters, TrainingConfig(**{"steps": None} | limits)).endswith(
        f" {left} left"
    )
