"""Saving checkpoints, and reading damaged ones."""

import numpy as np
import pytest
from rollouts import agent_for, alone, recipe

from rollcast.learner import checkpoints
from rollcast.learner.collective import SingleRank
from rollcast.learner.counters import RunCounters
from rollcast.runtime.errors import RollcastError


@pytest.fixture
def save(tmp_path):
    """A function that saves a checkpoint at a step count, and returns its parameters."""
    agent = agent_for(recipe("Counter"))
    learner = agent.learner(alone())
    saver = checkpoints.CheckpointSaver(tmp_path, 2, agent.description, learner, SingleRank(), [])

    def save(steps):
        saver(RunCounters(steps))
        return learner.weights()["parameters"]

    return save


def test_a_save_that_is_cut_short_leaves_the_last_checkpoint_whole(tmp_path, save, monkeypatch):
    saved = save(1)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(checkpoints, "write_json", None)
        save(2)
    (path,) = checkpoints.list_checkpoints(tmp_path)
    np.testing.assert_array_equal(checkpoints.Checkpoint.open(path).weights["parameters"], saved)
    save(3)
    save(10)
    assert sorted(p.name for p in tmp_path.iterdir()) == ["step-000000000003", "step-000000000010"]


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("checkpoint.json", '{"format": 2}', "format 2.*Upgrade"),
        ("checkpoint.json", '{"format": 1', "damaged"),
        ("policy.safetensors", "short", "damaged"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_says_why(tmp_path, save, name, contents, cause):
    save(1)
    (path,) = checkpoints.list_checkpoints(tmp_path)
    (path / name).write_text(contents)
    with pytest.raises(RollcastError, match=cause):
        _ = checkpoints.Checkpoint.open(path).weights
