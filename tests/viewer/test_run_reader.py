"""What the viewer reads from a run's folder."""

from contextlib import closing
from unittest.mock import patch

import pytest
from processes import Run

from rollcast.experiments.monitoring.event_log import append_event
from rollcast.experiments.monitoring.live_status import LiveStatusWriter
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


def test_a_run_is_recovering_from_a_fault_until_it_says_otherwise(tmp_path):
    reader = RunReader(tmp_path)
    with closing(LiveStatusWriter(tmp_path)) as live:
        assert reader.read()["health"]["status"] == "starting"
        live.follow(lambda: {"learner": {}, "servers": [], "ranks": []})
        append_event(tmp_path, "fault", "Group 0 failed.\nA traceback", steps=5)
        assert tuple(reader.read()["health"].values()) == ("recovering", "Group 0 failed.", "")
        append_event(tmp_path, "recovery", "Recovered.", steps=6)
        assert reader.read()["health"]["status"] == "running"


def test_a_failed_run_of_the_first_release_shows_the_cause_in_its_log(tmp_path):
    (tmp_path / "summary.json").write_text('{"format": 1, "stop_reason": "error"}')
    (tmp_path / "train.log").write_text(
        "2026-01-01 10:00:00 Failed in 3.5 s: 128 steps\n"
        "2026-01-01 10:00:00 The run has used its 1 restarts.\nThe first fault was this: boom\n"
        "2026-01-01 10:00:01 The run is in run\n"
    )
    health = RunReader(tmp_path).read()["health"]
    assert health["headline"] == "The run failed: The run has used its 1 restarts."
    assert health["details"] == "The first fault was this: boom"


def test_a_run_that_raised_or_could_not_set_up_shows_why(cli):
    def headline(run):
        return RunReader(run.path).read()["health"]["headline"]

    assert "NoSuchEnv" in headline(cli.train("environment.id=NoSuchEnv-v0", status=1))

    bug = OverflowError("in the loss")
    with patch("rollcast.agents.ppo.PPO.loss", side_effect=bug), pytest.raises(OverflowError):
        cli.run("rollcast", "train", "executor=debug", "agent.unroll=4", "run_dir=bug")
    assert headline(Run(cli.folder / "bug")) == "The run failed: OverflowError: in the loss"
