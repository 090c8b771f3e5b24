"""Forecasting a layout's speed from the costs of its parts."""

import pytest

from rollcast.experiments.composer.forecast import (
    Cost,
    LayoutSizes,
    StepCost,
    best_first,
    round_seconds,
)

SIZES = LayoutSizes(cores=2, ranks=1, groups=4, actors=1, workers=2, unroll=10, overlapped=True)
WAITING_STEP = StepCost(Cost(seconds=1, cpu_seconds=0), actor_seconds=0, worker_seconds=1)


def placement(ranks, steps_per_second, cannot_run=""):
    return {
        "inference": "cpu",
        "learning": "cpu",
        "replay": "cpu",
        "actors": 1,
        "ranks": ranks,
        "steps_per_second": steps_per_second,
        "cannot_run": cannot_run,
    }


def test_a_worker_steps_its_groups_one_after_another():
    assert round_seconds(SIZES, WAITING_STEP, Cost(0, 0)) == pytest.approx(2 * 10)


def test_learning_adds_to_collecting_unless_they_overlap():
    assert round_seconds(SIZES._replace(overlapped=False), WAITING_STEP, Cost(5, 5)) == 20 + 5


def test_a_round_takes_at_least_its_cpu_time_over_the_cores():
    busy_step = StepCost(Cost(seconds=1, cpu_seconds=1), actor_seconds=0, worker_seconds=1)
    assert round_seconds(SIZES, busy_step, Cost(10, 20)) == (40 + 20) / 2


def test_the_simpler_layout_wins_a_tie_and_one_that_cannot_run_is_last():
    placements = [
        placement(ranks=4, steps_per_second=999, cannot_run="no"),
        placement(ranks=2, steps_per_second=101),
        placement(ranks=1, steps_per_second=100),
        placement(ranks=3, steps_per_second=50),
    ]
    assert [row["ranks"] for row in best_first(placements)] == [1, 2, 3, 4]
