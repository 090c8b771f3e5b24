"""Writes that fail."""

import pytest
from full_disk import files_limited_to

from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import append_whole, write_atomically


@pytest.mark.parametrize(
    ("write", "data"),
    [(write_atomically, bytes(2 << 20)), (append_whole, "x" * (2 << 20))],
    ids=["replace", "append"],
)
def test_a_failed_write_names_its_file_and_leaves_the_folder_as_it_was(tmp_path, write, data):
    (file := tmp_path / "notes").write_text("before")
    with files_limited_to(1 << 20), pytest.raises(RollcastError, match=f"Cannot write {file}: "):
        write(file, data)
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "before"
