"""Choosing a layout by timing this machine, and training with the choice."""

import json

from pearl_files import ALGO_SPEC, saved

TIMED_PARTS = {
    "env step",
    "wire",
    "inference",
    "learner",
    "replay insert",
    "replay sample",
    "replay update",
}


def test_what_is_measured_here_can_be_trained_with_and_changes_no_hyperparameter(shell):
    spec = saved(shell.folder / "algo.json", ALGO_SPEC | {"replay_prioritized": "True"})
    job = f"algo_spec={spec}", "agent.warmup_steps=0"
    fixed = "layout.inference=cpu", "layout.replay=cpu"
    result = json.loads(shell.run("rollcast", "compose", *job, *fixed, "--json", "--out=m.json"))
    assert {row["primitive"] for row in result["primitives"]} >= TIMED_PARTS
    assert result["links"][0]["gb_per_s"] > 0
    assert not result["placements"][0]["cannot_run"]
    assert any("host's memory" in placement["cannot_run"] for placement in result["placements"])

    run = shell.train(*job, "layout.mapping=m.json", "training.steps=100")
    assert run.summary["ranks"] == result["mapping"]["ranks"]
    assert "minibatch 24" in run.output


def test_auto_composes_and_then_trains(shell):
    devices = "layout.learning=cpu", "layout.inference=cpu"
    processes = "layout.ranks=1", "layout.threads=1", "layout.envs=inline"
    run = shell.train("layout.mapping=auto", *devices, *processes, "training.steps=256")
    assert "Chose layout.inference=cpu" in run.output
    assert run.summary["steps"] == 256
