"""A run's status, from the files in its folder."""

import json
import time

import pytest

from rollcast.runtime.errors import RollcastError
from rollcast.runtime.run_files import RunStatus, read_status

LEARNER = {"host": "node1", "addresses": ["tcp://node1:5"]}
SERVER = {"host": "node2", "addresses": ["tcp://node2:6"]}


def write_live(folder, age_s=0, version=1):
    live = {
        "format": version,
        "time": time.time() - age_s,
        "learner": LEARNER,
        "servers": [SERVER],
        "ranks": [],
    }
    (folder / "live.json").write_text(json.dumps(live))


def test_a_running_run_gives_its_addresses(tmp_path):
    write_live(tmp_path)
    assert read_status(tmp_path) == RunStatus("running", LEARNER, [SERVER], [])


def test_a_run_that_was_killed_has_failed_and_has_no_addresses(tmp_path):
    (tmp_path / "train.log").touch()
    write_live(tmp_path, age_s=60)
    assert read_status(tmp_path) == RunStatus("failed")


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
