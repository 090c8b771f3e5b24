"""Users' text stays text in all that a run writes and prints."""

import re
from multiprocessing import Pipe

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rollcast.experiments.monitoring.scalars import ProgressTable
from rollcast.experiments.reports.tables import FORMATS
from rollcast.proto.text import escape_surrogates
from rollcast.runtime.lifeline import Channel
from rollcast.runtime.progress import ProgressReader
from rollcast.viewer.run_reader import RunReader

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
KEYS = ["a\nb", "a\\nb", "a\rb", 'a,"\r\n1,b', "a\x00\x1b[2J"]
INFO_KEYS = [*KEYS, "a\udc80", "a\\udc80"]
ENV = """
from envs import Chores

class Wordy(Chores):
    failed = False

    def step(self, action):
        if not Wordy.failed:
            Wordy.failed = True
            raise ValueError("\\x1b[2Jwiped\\udc80")
        *rest, info = super().step(action)
        numbers = {{key: float(n) for n, key in enumerate({keys!a})}}
        return *rest, info | numbers | {{"words": "one\\ntwo\\x1b]0;title\\x07\\udc80"}}
"""


@pytest.mark.parametrize("key", KEYS)
def test_a_table_with_any_name_in_its_header_resumes(tmp_path, key):
    path = tmp_path / "progress.csv"
    table = ProgressTable(path, steps=0)
    table.write({"steps": 1, key: 5})
    table.write({"steps": 2, key: 6})
    ProgressTable(path, steps=1).write({"steps": 3, key: 7})
    rows = [row.by_column() for row in ProgressReader(path).new_rows()]
    assert rows == [{"steps": "1", key: "5"}, {"steps": "3", key: "7"}]


@pytest.mark.slow
def test_a_run_with_any_info_keys_and_texts_resumes_and_prints_only_text(cli):
    cli.draws_returns = True
    (cli.folder / "wordy.py").write_text(ENV.format(keys=INFO_KEYS))
    small = "agent.unroll=4", "environment.count=2", "training.steps=16"
    run = cli.train("environment.id=wordy.py:Wordy", *small)
    resume = "--resume", run.path, "executor=debug", "training.steps=32"
    output = run.output + cli.run("rollcast", "train", *resume)
    output += cli.run("rollcast", "test", run.path, "testing.tasks=[b/test]")
    output += (run.path / "train.log").read_text()
    assert r"\x1b[2Jwiped\udc80" in output
    assert r"one\ntwo\x1b]0;title\x07\udc80" in output
    assert not CONTROL.search(output)

    columns = [f"info/{key}" for key in escape_surrogates(INFO_KEYS)]
    assert [float(run.progress[-1][column]) for column in columns] == list(range(len(INFO_KEYS)))
    assert set(columns) <= set(EventAccumulator(str(run.path)).Reload().Tags()["scalars"])
    assert RunReader(run.path).read()["curve"][-1][0] == 32


def test_an_error_with_any_text_is_printed_as_text(cli):
    (cli.folder / "wordy.py").write_text(ENV.format(keys=[]))
    run = cli.train("environment.id=wordy.py:Wordy", "environment.max_restarts=0", status=1)
    assert r"\x1b[2Jwiped\udc80" in run.output
    assert not CONTROL.search(run.output)


def test_a_child_can_report_any_text():
    parent, child = map(Channel, Pipe())
    child.send({"error": "\udc80"})
    assert parent.receive() == {"error": "\udc80"}


def test_keys_stay_distinct_when_their_surrogates_are_escaped():
    keys = ["\udc80", "\\udc80", "\\\udc80", "\\\\udc80", "\ud83d\ude00", "\U0001f600"]
    assert len({key.encode() for key in escape_surrogates(keys)}) == len(keys)
    assert escape_surrogates({"C:\\users": ["é"]}) == {"C:\\users": ["é"]}


@pytest.mark.parametrize("name", FORMATS)
def test_a_table_of_runs_has_no_control_characters(name):
    assert not CONTROL.search(FORMATS[name]([{"test \x1b[2J": "a\x07\udc80"}]))
