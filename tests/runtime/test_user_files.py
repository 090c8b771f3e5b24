"""Numbers in tables, whose marks mean different things in different countries."""

import pytest

from rollcast.runtime.errors import RollcastError
from rollcast.runtime.user_files import read_lines


def last_number(folder, text):
    (folder / "table.csv").write_text(text)
    return read_lines(str(folder / "table.csv"), ["a", "b"])[-1].number_at(1, "b")


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("a,b\n1,1.234", 1.234),
        ("a;b\n0.5;1.234", 1.234),
        ("a;b\n0,5;1,234", 1.234),
        ("a;b\n1;0,234", 0.234),
        ("a\tb\n1\t1,6E-07", 1.6e-7),
    ],
)
def test_a_number_is_read_if_it_or_its_file_shows_the_decimal_mark(tmp_path, text, number):
    assert last_number(tmp_path, text) == number


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ('a,b\n1,"1,234"', "Write 1234 or 1,2340"),
        ("a;b\n1;1.234", "Write 1234 or 1.2340"),
        ("a;b\n0,5;1.234", "Write 1234 or 1.2340"),
        ("a\tb\n0.5\t1,234", "Write 1234 or 1,2340"),
        ("a;b\n0,5;1.234,5", "no separator between thousands"),
        ("a;b\n0,5;1 234", "no separator between thousands"),
    ],
)
def test_a_number_that_may_be_in_thousands_is_never_guessed(tmp_path, text, fix):
    with pytest.raises(RollcastError, match=f"line 2: b is .*{fix}"):
        last_number(tmp_path, text)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a,b\ncafé,1".encode("cp1252"), r"table.csv must be UTF-8, and is not at 'caf\\xe9'"),
        ("a,b\n1,1".encode("utf-16"), "table.csv must be UTF-8"),
        (b"a|b\n1|2", "commas, semicolons or tabs"),
    ],
)
def test_a_file_that_cannot_be_read_rightly_is_refused(tmp_path, data, message):
    (tmp_path / "table.csv").write_bytes(data)
    with pytest.raises(RollcastError, match=message):
        read_lines(str(tmp_path / "table.csv"), ["a", "b"])[0].columns(["a", "b"])
