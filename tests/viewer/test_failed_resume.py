"""A stopped run whose resume fails before it trains."""

import json
import shutil

from processes import ROOT

from rollcast.viewer.run_reader import RunReader


def test_the_viewer_shows_why_and_not_the_earlier_ending(cli):
    run = shutil.copytree(ROOT / "tests/compatibility/format-1/sac", cli.folder / "run")
    summary = json.loads((run / "summary.json").read_text()) | {"stop_reason": "interrupted"}
    (run / "summary.json").write_text(json.dumps(summary))
    assert "no environment" not in str(RunReader(run).read()["health"])
    resume = "rollcast", "train", "--resume", run, "executor=debug"
    cli.run(*resume, "environment.id=Absent-v0", status=1)
    assert "no environment" in str(RunReader(run).read()["health"])
