"""A run's status, from the files in its folder."""

import json
import os
import time

import pytest

from rollcast.runtime.errors import RollcastError
from rollcast.runtime.run_files import RunStatus, StatusReader, identify_process, read_status

LEARNER = {"host": "node1", "addresses": ["tcp://node1:5"]}
SERVER = {"host": "node2", "addresses": ["tcp://node2:6"]}


def write_live(folder, age_s=0, version=1, clock_error_s=0, **more):
    live = {
        "format": version,
        "time": time.time() - age_s + clock_error_s,
        "learner": LEARNER,
        "servers": [SERVER],
        "ranks": [],
    }
    (folder / "live.json").write_text(json.dumps(live | more))
    os.utime(folder / "live.json", (time.time() - age_s,) * 2)


def test_a_running_run_gives_its_addresses(tmp_path):
    write_live(tmp_path)
    assert read_status(tmp_path) == RunStatus("running", LEARNER, [SERVER], [])


def test_a_run_that_was_killed_has_failed_and_has_no_addresses(tmp_path):
    (tmp_path / "train.log").touch()
    write_live(tmp_path, age_s=60)
    assert read_status(tmp_path) == RunStatus("failed")


def test_a_run_on_this_machine_lives_as_long_as_its_process(tmp_path):
    process = identify_process(os.getpid())
    write_live(tmp_path, age_s=60, process=process)
    assert read_status(tmp_path).state == "running"
    for dead in {"pid": 2**22 + 1}, {"started": process["started"] - 60}:  # the second is reused
        write_live(tmp_path, process=process | dead)
        assert read_status(tmp_path).state == "failed"


@pytest.mark.parametrize("clock_error_s", [-3600, 0, 3600])
def test_a_run_on_another_machine_is_judged_by_its_silence(tmp_path, clock_error_s):
    elsewhere = identify_process(os.getpid()) | {"scope": "node1"}
    write_live(tmp_path, clock_error_s=clock_error_s, process=elsewhere | {"pid": 2**22 + 1})
    assert read_status(tmp_path).state == "running"
    write_live(tmp_path, age_s=60, clock_error_s=clock_error_s, process=elsewhere)
    assert read_status(tmp_path).state == "failed"


def test_a_reader_whose_own_clock_is_wrong_sees_that_a_run_writes(tmp_path):
    reader = StatusReader(tmp_path)
    for age_s in 3600, 3599:
        write_live(tmp_path, age_s)
        status = reader.read()
    assert (status.state, status.silent_s) == ("running", 0)


@pytest.mark.parametrize(
    ("reason", "state"), [("steps", "done"), ("interrupted", "stopped"), ("error", "failed")]
)
def test_an_ended_run_takes_its_state_from_its_summary(tmp_path, reason, state):
    (tmp_path / "summary.json").write_text(json.dumps({"stop_reason": reason}))
    assert read_status(tmp_path).state == state


def test_a_newer_format_is_refused(tmp_path):
    write_live(tmp_path, version=2)
    with pytest.raises(RollcastError, match="Upgrade"):
        read_status(tmp_path)
