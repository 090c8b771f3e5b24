"""What the viewer reads from a run's folder."""

from rollcast.experiments.monitoring.scalars import ProgressTable
from rollcast.viewer.run_reader import RunReader


def test_a_run_that_never_started_has_a_state_and_no_curve(tmp_path):
    reader = RunReader(tmp_path)
    assert reader.read()["state"] == "queued"
    assert reader.read()["curve"] == []
    (tmp_path / "failure.txt").write_text("It could not start.")
    assert reader.read()["state"] == "failed"


def test_a_curve_stays_short_and_follows_new_columns_and_resumes(tmp_path):
    path = tmp_path / "progress.csv"
    table = ProgressTable(path, steps=0)
    reader = RunReader(tmp_path)
    for steps in range(1, 3001):
        row = {"time/total_timesteps": steps, "time/time_elapsed": steps / 2}
        if steps > 5:
            row["rollout/ep_rew_mean"] = -steps
        table.write(row)
        if steps in (3, 700):
            assert reader.read()["curve"][-1][0] == steps
    curve = reader.read()["curve"]
    assert 300 <= len(curve) <= 601
    assert curve[0] == [1, 0.5, None]
    assert curve[-1] == [3000, 1500, -3000]

    ProgressTable(path, steps=100)
    assert reader.read()["curve"][-1] == [100, 50, -100]
    ProgressTable(path, steps=0)
    assert reader.read()["curve"] == []
