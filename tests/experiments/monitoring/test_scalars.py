"""Writing `progress.csv`."""

from rollcast.experiments.monitoring.scalars import ProgressTable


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
