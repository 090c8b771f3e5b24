"""Tasks, validation, and the best checkpoint."""

import csv
import json

import pytest
from processes import ALONE, ENVS
from small_runs import RankInProcess

from rollcast.experiments.evaluation.evaluator import evaluate
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.errors import RollcastError


def test_each_phase_has_its_own_tasks_and_the_best_checkpoint_is_kept(shell):
    tasks = "training.tasks=a/train", "training.validation.tasks=a/validation", "testing=all"
    sizes = (
        "agent.unroll=16",
        "training.steps=512",
        "training.validation.every_steps=256",
        "checkpoint.keep=1",
    )
    run = RankInProcess(shell).train(
        f"environment.id={ENVS}:Chores", *tasks, *sizes, "testing.after_training=true"
    )
    assert {length for _, _, length, _ in run.episodes} == {1, 2}
    with (run.path / "validation.csv").open() as file:
        scores = [(float(row["mean_return"]), int(row["steps"])) for row in csv.DictReader(file)]
    folder = RunFolder(run.path)
    assert len(scores) == 2 and folder.checkpoint().counters.steps == max(scores)[1]
    assert json.loads((folder.checkpoint().path / "validation.json").read_text())["lengths"] == [3]

    results = run.read("test-results.json")
    assert results["lengths"] == [4, 9, 6] and results["tasks"][1]["info"]["words"] == "did 9"
    assert results["sets"]["a/test"]["geometric_means"] == {"size_ratio": pytest.approx(6)}
    drawn = {"testing.stochastic": True, "testing.episodes_per_task": 20, "testing.max_tasks": 1}
    results, kept = evaluate(folder, drawn, "512")
    assert (
        not kept and results["lengths"] == [4] * 20 + [6] * 20 and len(set(results["returns"])) > 2
    )
    assert evaluate(folder, drawn, "last")[0]["returns"] == results["returns"]
    with pytest.raises(RollcastError, match=r"Choose from .*512.*best, last"):
        evaluate(folder, {}, "7")
    with pytest.raises(RollcastError, match="Did you mean a/test"):
        evaluate(folder, {"testing.tasks": "a/tset"})

    server = shell.serve(
        f"{ENVS}:Chores", "--kwarg=sets=false", "--envs=2", "--workers=1", "--isolate"
    )
    served = {"environment.servers": server.address, "testing.tasks": [5, 2, 8]}
    assert evaluate(folder, served)[0]["lengths"] == [5, 2, 8]


def test_an_early_best_outlives_the_checkpoints_after_it(cli):
    """The environment pays less at each validation."""
    source = """
import gymnasium as gym, pathlib
class Fading(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        return 0, {}
    def step(self, action):
        validations = pathlib.Path("run/validation.csv").read_bytes().splitlines()
        return 0, -len(validations), True, False, {}
"""
    (cli.folder / "fading.py").write_text(source)
    limits = (
        "agent.unroll=8",
        "training.steps=192",
        "training.validation.every_steps=64",
        "checkpoint.keep=1",
    )
    cli.run(*ALONE, "environment.id=fading.py:Fading", *limits, "executor=debug", "run_dir=run")
    kept = sorted(path.name for path in (cli.folder / "run/checkpoints").iterdir())
    assert kept == ["best-000000000064", "step-000000000192"]
