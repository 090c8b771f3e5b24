"""Cutting a run's logs back to the checkpoint that it resumes from."""

import pytest

from rollcast.experiments.monitoring.scalars import drop_rows_after


@pytest.mark.parametrize(
    ("before", "after"),
    [(b"s,r\r\n1,5\r\n2,6\r\n3,7\r\n", b"s,r\r\n1,5\r\n2,6\r\n"), (b"s,r\n1,5\n2,", b"s,r\n1,5\n")],
)
def test_rows_past_the_checkpoint_or_half_written_are_dropped(tmp_path, before, after):
    table = tmp_path / "table.csv"
    table.write_bytes(before)
    drop_rows_after(table, 2)
    assert table.read_bytes() == after
