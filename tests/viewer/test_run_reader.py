"""What the viewer reads from a run's folder."""

import json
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


def marks_of(reader):
    return [(mark["steps"], mark["kind"]) for mark in reader.read()["marks"]]


@pytest.mark.slow
def test_a_resume_discards_the_marks_past_its_checkpoint_and_marks_the_kill(cli):
    settings = "agent.unroll=4", "agent.hidden=[8]", "agent.epochs=1", "agent.schedule_steps=999"
    run = cli.train(*settings, "training.steps=64")
    reader = RunReader(run.path)
    # What a start leaves that went on from that checkpoint, and was killed at step 900.
    append_event(run.path, "fault", "Before the checkpoint.", steps=32)
    append_event(run.path, "stall", "After it.", steps=96)
    with (run.path / "episodes.csv").open("a") as episodes:
        episodes.write("900,20.0,20,0\n")
    live = {"format": 1, "time": 0, "steps": 800, "learner": None, "servers": [], "ranks": []}
    (run.path / "live.json").write_text(json.dumps(live))
    assert marks_of(reader) == [(32, "fault"), (96, "stall")]

    cli.run("rollcast", "train", "--resume", run.path, "executor=debug", "training.steps=128")
    assert marks_of(reader) == marks_of(RunReader(run.path)) == [(32, "fault"), (900, "fault")]
    events = reader.read()["events"]
    assert [event["text"] for event in events if event.get("discarded")] == ["After it."]
    assert "The trainer was killed. The run goes on from step 64." in str(events)


def test_any_number_of_faults_is_marked_in_a_bounded_list(tmp_path):
    for steps in range(2000):
        append_event(tmp_path, "fault", "Crashed.", steps)
    marks = RunReader(tmp_path).read()["marks"]
    assert [(mark["steps"], mark["count"]) for mark in marks] == [(n, 4) for n in range(0, 2000, 4)]


@pytest.mark.parametrize(
    ("episodes", "restarts", "status", "ending"),
    [
        (
            0,
            125,
            "no episodes",
            ", after 125 restarts, but no episode ended. See the faults below.",
        ),
        (0, 0, "no episodes", ", but no episode ended. See environment.max_episode_steps."),
        (2, 125, "many faults", ", after 125 restarts, and only 2 of its episodes ended."),
        (900, 1, "done", ", after 1 restart."),
    ],
)
def test_a_run_is_done_only_if_its_episodes_ended(tmp_path, episodes, restarts, status, ending):
    summary = {"format": 1, "stop_reason": "steps", "episodes": episodes, "restarts": restarts}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    health = RunReader(tmp_path).read()["health"]
    assert (health["status"], health["headline"]) == (status, f"Reached the step limit{ending}")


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


def test_a_table_with_bad_bytes_keeps_its_earlier_points(tmp_path):
    (tmp_path / "progress.csv").write_bytes(b"time/total_timesteps\n1\n\xa02\n")
    assert RunReader(tmp_path).read()["curve"] == [[1, None, None]]
