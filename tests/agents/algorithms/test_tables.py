"""Reading steps from tables, as historians and spreadsheets write them."""

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from rollcast.agents.data.datasets import describe_dataset, read_dataset
from rollcast.agents.data.tables import TableConfig
from rollcast.proto.description import Description
from rollcast.runtime.errors import RollcastError

COLUMNS = {"observation": ["Temp [K]"], "action": ["valve*"]}
HEADER = "Timestamp,Batch,Temp [K],Valve %,Reward,Done"
ROWS = [
    "2024-01-31 23:58,A,1350.25,0.5,1,false",
    "2024-01-31 23:59,A,1351,0.25,2,false",
    "2024-02-01 00:00,A,1352,0.5,3,true",
    "2024-02-01 00:01,B,1250,0.75,4,false",
    "2024-02-01 00:02,B,1251,0.5,5,false",
    "2024-02-01 00:03,B,1252,0.5,6,false",
    "2024-02-01 00:04,B,1253,0.5,7,false",
    "2024-02-01 00:05,B,1254,0.5,8,false",
]
CLEAN = "\n".join([HEADER, *ROWS])
# Each episode's observations, rewards, and whether it terminated.
FIRST = [1350.25, 1351, 1352, 1352], [1, 2, 3], True
SECOND = [1250, 1251, 1252, 1253, 1254], [4, 5, 6, 7], False


@pytest.fixture
def read(tmp_path):
    def read(table, description=None, **settings):
        file = tmp_path / ("log.csv" if isinstance(table, str) else "log.parquet")
        file.write_text(table) if isinstance(table, str) else table.to_parquet(file)
        config = TableConfig(**COLUMNS | settings)
        read.description = description or describe_dataset(str(file), config, True)
        return [
            (
                [*x.frames[0][:-1].ravel(), *x.final_frames[0].ravel()],
                x.reward.ravel().tolist(),
                x.terminated.any(),
            )
            for x in read_dataset(str(file), read.description, config, True)[0]
        ]

    return read


def german(text):
    text = text.replace(",", ";").replace(".", ",").replace(";1350,", ";1.350,")
    return "\ufeff" + text.replace("2024-01-31", "31.01.2024").replace("2024-02-01", "01.02.2024")


SAME = {
    "clean": CLEAN,
    "german": german(CLEAN),
    "american": CLEAN.replace("2024-01-31", "1/31/2024").replace("2024-02-01", "2/1/2024"),
    "tabs and spaces": CLEAN.replace(",", " \t "),
    "title, units and total": "\n".join(
        ["Line 2", "", HEADER, ",,K,m3/h,,", *ROWS, "Total,,,,36,"]
    ),
    "newest first": "\n".join([HEADER, *ROWS[2::-1], *ROWS[:2:-1]]),
    "overlapping exports": "\n".join([HEADER, *ROWS[:5], "", HEADER, *ROWS[3:]]),
    "a delimiter ends each row": ",\n".join([f"{HEADER}\n{ROWS[0]}", *ROWS[1:], ""]),
    "dates apart, newest first": "\n".join(
        [HEADER.replace("Timestamp", "Date,Time")]
        + [row.replace(" ", ",") for row in [*ROWS[2::-1], *ROWS[:2:-1]]]
    ),
    "merged cells": CLEAN.replace(":59,A", ":59,").replace(":02,B", ":02,"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", SAME)
def test_a_table_gives_the_same_steps_however_it_was_saved(read, case):
    assert read(SAME[case]) == [FIRST, SECOND]
    assert read.description.action_space == spaces.Box(0.25, 0.75, (1,))


def test_parquet_with_its_times_as_the_index(read, tmp_path):
    (tmp_path / "source.csv").write_text(CLEAN)
    frame = pd.read_csv(tmp_path / "source.csv", parse_dates=["Timestamp"], index_col="Timestamp")
    cut = ([1250, 1251], [4], False), ([1253, 1254], [7], False)
    assert read(frame.drop(frame.index[5])) == [FIRST, *cut]


def test_a_parquet_column_of_lists_gives_a_column_for_each_item(read):
    frame = pd.DataFrame({"state": [[1, 2], [3, 4], [5, 6]], "valve": 0.5, "reward": 5})
    assert read(frame, observation=[]) == [([1, 2, 3, 4, 5, 6], [5, 5], False)]


@pytest.mark.parametrize("cell", ["", "Bad Input", "#DIV/0!", "NaN", "inf"])
def test_no_step_spans_a_missing_observation(read, cell):
    cut = ([1250, 1251], [4], False), ([1253, 1254], [7], False)
    assert read(CLEAN.replace("1252", cell)) == [FIRST, *cut]


def test_a_row_with_no_action_still_ends_the_step_before_it(read):
    cut = ([1250, 1251, 1252], [4, 5], False), ([1253, 1254], [7], False)
    assert read(CLEAN.replace("1252,0.5", "1252,")) == [FIRST, *cut]
    assert read(CLEAN.replace("1352,0.5,3", "1352,,"))[0] == ([1350.25, 1351, 1351], [1, 2], True)


def test_blanks_are_filled_only_if_asked_and_never_across_episodes(read):
    assert read(CLEAN.replace("1252", ""), fill=True)[1][0] == [1250, 1251, 1251, 1253, 1254]
    assert read(CLEAN.replace("1250", ""), fill=True)[1][0] == [1251, 1252, 1253, 1254]


def test_when_clocks_go_back_the_two_hours_are_not_mixed(read):
    times = "02:00", "02:20", "02:40", "02:00", "02:20", "02:40"
    rows = (f"2024-10-27 {time},{n},0.5,0" for n, time in enumerate(times))
    episodes = read("\n".join(["Time,Temp [K],Valve,Reward", *rows]))
    assert [seen for seen, *_ in episodes] == [[0, 1, 2], [3, 4, 5]]


def test_the_spaces_follow_the_numbers_or_the_settings(read):
    table = "Temp [K],Valve,Reward\n1000000000.5,off,0\n1000000001,ON,0\n1000000002,on,0"
    assert read(table)[0][0] == [1000000000.5, 1000000001, 1000000002]
    assert read.description.action_space == spaces.Discrete(2)
    read(table, bounds=[[0, 5]])
    assert read.description.action_space == spaces.Box(0, 5, (1,))


AMBIGUOUS = "Temp [K];Valve;Reward\n1,250;1;0\n1,500;2;0\n1,750;1;0"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CLEAN.replace("Temp", "Tmp"), r"no column 'Temp \[K\]'. Set agent.table.observation"),
        (CLEAN.replace("Done", "Reward"), "reward has too many columns"),
        (CLEAN.replace("1251", "1251 K"), r"in line 6, 'Temp \[K\]' is '1251 K'"),
        (CLEAN.replace("2024-02-01 00:02", "25:61"), "in line 6, 'Timestamp' is '25:61'"),
        (CLEAN.replace("1251", "1,251"), "line 6 has more cells than its header"),
        (CLEAN.replace(",0.5,", ",,"), "only 2 steps in 8 rows. 'Valve %' lacks a number in 6"),
        (AMBIGUOUS, "'1,250'. That may be in thousands"),
        (HEADER, "no rows"),
        ("", "Cannot read"),
    ],
)
def test_what_cannot_be_read_is_named(read, table, message):
    with pytest.raises(RollcastError, match=message):
        read(table)


def test_the_decimal_mark_can_be_given(read):
    assert read(AMBIGUOUS, decimal="comma")[0][0] == [1.25, 1.5, 1.75]
    assert read(AMBIGUOUS, decimal="point")[0][0] == [1250, 1500, 1750]


def test_a_table_must_fit_an_environment_that_is_given(read):
    boxes = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(0, 1, (1,))
    with pytest.raises(RollcastError, match="has 1 columns of observations, and not 2"):
        read(CLEAN, Description("Tank", *boxes))
