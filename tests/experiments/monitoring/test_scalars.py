"""Writing `progress.csv`."""

import pytest

from rollcast.experiments.monitoring.scalars import ProgressTable
from rollcast.runtime.errors import RollcastError


def test_a_new_metric_widens_the_table_also_after_a_resume(tmp_path):
    path = tmp_path / "progress.csv"
    table = ProgressTable(path, steps=0)
    table.write({"steps": 1})
    table.write({"steps": 2, "loss": 0.5})
    table.write({"steps": 3})
    assert path.read_bytes() == b"steps,loss\r\n1,\r\n2,0.5\r\n3,\r\n"

    resumed = ProgressTable(path, steps=2)
    resumed.write({"steps": 4, "return": 7})
    assert path.read_bytes() == b"steps,loss,return\r\n1,,\r\n2,0.5,\r\n4,,7\r\n"


def test_a_table_that_is_not_utf_8_is_refused_on_a_resume_and_left_as_it_was(tmp_path):
    path = tmp_path / "progress.csv"
    path.write_bytes(saved := "steps,info/café\n1,5\n2,6\n".encode("cp1252"))
    with pytest.raises(RollcastError, match="must be UTF-8"):
        ProgressTable(path, steps=1)
    assert path.read_bytes() == saved
