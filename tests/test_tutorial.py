"""The manual's lessons work as they are written."""

import re
import sys

import onnxruntime
from processes import ROOT, Run

from rollcast.experiments import load_policy


def blocks_of(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text())


def test_the_tutorial_ends_with_a_policy_that_keeps_the_tank_half_full(shell):
    simulator, use = blocks_of("tutorial.md", "python")
    (shell.folder / "tank.py").write_text(simulator)
    outputs = [shell.run("bash", "-ec", block) for block in blocks_of("tutorial.md", "sh")]
    assert "recovery      exact" in outputs[0]
    assert Run(shell.folder / "runs/tuned").summary["mean_return"] > 35
    assert (shell.folder / "curves.pdf").read_bytes().startswith(b"%PDF")
    assert shell.run(sys.executable, "-c", use).split() == ["1", "0"]
    exported = onnxruntime.InferenceSession(shell.folder / "tank.onnx")
    assert exported.run(["action"], {"observation": [[0.2], [0.8]]})[0].tolist() == [1, 0]


def test_the_script_that_replaces_a_stable_baselines3_one_runs(shell):
    (script,) = blocks_of("stable-baselines3.md", "python")
    assert (
        -2000
        < float(shell.run(sys.executable, "-c", script.replace("100_000", "4096")).split()[-1])
        < 0
    )
    assert load_policy(shell.folder / "runs").predict([1.0, 0.0, 0.0])[0].shape == (1,)
