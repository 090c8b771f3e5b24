"""TensorBoard's event files."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rollcast.experiments.monitoring.scalars import EventFile


def test_starts_within_one_second_keep_each_others_events(tmp_path):
    for start in range(3):
        events = EventFile(tmp_path, start)
        events.write({"loss": 1.0}, start + 1)
        events.close()
    stored = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [event.step for event in stored] == [1, 2, 3]
