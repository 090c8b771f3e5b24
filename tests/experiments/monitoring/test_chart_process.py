"""A run gets its chart whatever becomes of the process that draws it."""

import matplotlib  # noqa: F401  (before MPLBACKEND is set)
import psutil
import pytest

from rollcast.experiments.monitoring import chart_process
from rollcast.experiments.monitoring.chart_process import ReturnsChart


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "episodes.csv").write_text("steps,return,length,actor\n5,1,5,0\n")
    return tmp_path


@pytest.mark.subprocess
@pytest.mark.parametrize("child", ["ready", "stuck", "killed"])
def test_the_run_draws_the_chart_itself_only_if_its_child_cannot(folder, monkeypatch, child):
    monkeypatch.setenv(
        "MPLBACKEND", "module://matplotlib_inline.backend_inline"
    )  # as a notebook does
    drawn_here = []
    plot = chart_process._plot
    monkeypatch.setattr(chart_process, "_plot", lambda *x: drawn_here.append(plot(*x)))
    chart = ReturnsChart(folder, in_child=True)
    process = psutil.Process(chart._child.pid)
    if child == "ready":
        assert chart._child.channel._connection.poll(280)
    else:
        process.suspend() if child == "stuck" else process.kill()
    chart.draw("ppo")
    chart.close()
    assert (folder / "returns.png").read_bytes().startswith(b"\x89PNG")
    assert len(drawn_here) == (child != "ready") and not process.is_running()


def test_a_chart_that_cannot_be_written_is_only_a_warning(folder, caplog):
    (folder / "returns.png").mkdir()
    chart = ReturnsChart(folder, in_child=False)
    chart.draw("ppo")
    chart.close()
    assert "There is no returns.png. Cannot write" in caplog.text
