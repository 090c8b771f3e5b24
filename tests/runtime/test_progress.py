"""Reading `progress.csv` while a run appends to it, rewrites it and cuts it back."""

import pytest

from rollcast.runtime.errors import RollcastError
from rollcast.runtime.progress import ProgressReader


@pytest.fixture
def table(tmp_path):
    return tmp_path / "progress.csv"


def append(table, data):
    with table.open("ab") as file:
        file.write(data)


def new_rows(reader, **options):
    return [(row.number, row.by_column()) for row in reader.new_rows(**options)]


def test_a_missing_or_empty_file_has_no_rows(table):
    reader = ProgressReader(table)
    assert new_rows(reader) == []
    table.touch()
    assert new_rows(reader) == []
    assert reader.columns == []


def test_each_row_is_given_once(table):
    reader = ProgressReader(table)
    table.write_bytes(b"a,b\r\n1,2\r\n")
    assert new_rows(reader) == [(0, {"a": "1", "b": "2"})]
    assert new_rows(reader) == []
    append(table, b"3,\r\n")
    assert new_rows(reader) == [(1, {"a": "3", "b": ""})]


@pytest.mark.parametrize("written", range(1, 6))
def test_a_half_written_row_waits_for_its_end(table, written):
    row = b"1,23\r\n"
    reader = ProgressReader(table)
    table.write_bytes(b"a,b\r\n" + row[:written])
    assert new_rows(reader) == []
    append(table, row[written:])
    assert new_rows(reader) == [(0, {"a": "1", "b": "23"})]


@pytest.mark.parametrize(
    ("rewritten", "expected"),
    [
        (b"a,b\n1,\n2,\n", [{"a": "1", "b": ""}, {"a": "2", "b": ""}]),
        (b"z\n1\n2\n", [{"z": "1"}, {"z": "2"}]),
        (b"a\n1\n", [{"a": "1"}]),
        (b"a\n1\n3\n4\n", [{"a": "1"}, {"a": "3"}, {"a": "4"}]),
        (b"a\n", []),
    ],
    ids=["new column", "new header", "cut back", "cut back and regrown", "cut to nothing"],
)
def test_a_changed_file_is_read_again_from_its_start(table, rewritten, expected):
    reader = ProgressReader(table)
    table.write_bytes(b"a\n1\n2\n")
    assert len(new_rows(reader)) == 2
    table.write_bytes(rewritten)
    assert new_rows(reader) == list(enumerate(expected))
    assert reader.row_count == len(expected)


@pytest.mark.parametrize(
    "saved",
    [
        b"a,b\n1,2",
        b"a,b\r1,2\r",
        b"\xef\xbb\xbfa,b\r\n1,2\r\n",
        b'"a", "b"\n"1", "2"\n',
        b"\na,b\n\n1,2\n\n",
    ],
    ids=["no last line ending", "CR", "byte-order mark", "quotes and spaces", "blank lines"],
)
def test_a_file_reads_the_same_however_it_was_saved(table, saved):
    table.write_bytes(saved)
    assert new_rows(ProgressReader(table), include_unfinished=True) == [(0, {"a": "1", "b": "2"})]


def test_a_column_name_may_hold_a_comma_or_a_line_break(table):
    table.write_bytes(b'"a,b","c\nd"\r\n1,2\r\n')
    assert new_rows(ProgressReader(table)) == [(0, {"a,b": "1", "c\nd": "2"})]


@pytest.mark.parametrize("saved", [b"a,caf\xe9\n1,2\n", b"a,b\n1,2\n3,\xa0\n"])
def test_bytes_that_are_not_utf_8_are_refused_each_time(table, saved):
    table.write_bytes(saved)
    reader = ProgressReader(table)
    for _ in range(2):
        with pytest.raises(RollcastError, match=r"progress.csv must be UTF-8"):
            new_rows(reader)
