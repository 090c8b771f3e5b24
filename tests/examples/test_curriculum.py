"""The example of a curriculum by callback."""

import json
import runpy
import sys

from processes import EXAMPLES

from rollcast.experiments import train

SCRIPT = EXAMPLES / "curriculum.py"


def test_the_curriculum_opens_a_lock_that_plain_ppo_does_not(shell):
    assert "The whole lock pays 1.0" in shell.run(sys.executable, SCRIPT)
    (file,) = shell.folder.glob("runs/**/summary.json")
    summary = json.loads(file.read_text())
    assert summary["stop_reason"] == "callback"

    example = runpy.run_path(str(SCRIPT))
    plain = train(
        example["SETTINGS"] | {"training.steps": summary["steps"]},
        environment=example["Lock"],
        executor="debug",
        run_dir=shell.folder / "plain",
    )
    assert plain.summary["mean_return"] == 0
