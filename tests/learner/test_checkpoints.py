"""Saving checkpoints, and reading damaged ones."""

import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from processes import ROOT
from rollouts import agent_for, alone, recipe

from rollcast.agents.data.replay import Replay
from rollcast.experiments import load_policy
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


def test_a_file_in_parts_has_the_bytes_that_the_library_writes():
    rng = np.random.default_rng(0)
    arrays = {
        "column": rng.integers(255, size=(700, 2, 4000), dtype=np.uint8)[:, 1],
        "transposed": rng.random((3, 5), np.float32).T,
        "big-endian": np.arange(3, dtype=">i4"),
        "flags é": np.array([True, False, True]),
        "scalar": np.array(2.5),
        "no rows": np.zeros((0, 3), np.int64),
        "no columns": np.zeros((3, 0), np.int16),
    }
    expected = safetensors.numpy.save({name: x.copy() for name, x in arrays.items()})
    assert b"".join(checkpoints.safetensors_parts(arrays)) == expected


def test_saving_a_replay_takes_no_copy_of_it(tmp_path, monkeypatch):
    replay = Replay(rows=1000, envs=2, stack=1)
    saved = {name: np.zeros(1000) for name in replay.rings()}
    frames = np.random.default_rng(0).integers(255, size=(1000, 20_000), dtype=np.uint8)
    saved |= {"frames.0": frames, "position": np.array([999, 1000])}
    replay.restore(0, saved)
    agent = agent_for(recipe("Counter"))
    learner = agent.learner(alone())
    monkeypatch.setattr(learner, "experience", replay.export)
    saver = checkpoints.CheckpointSaver(tmp_path, 2, agent.description, learner, SingleRank(), [0])
    tracemalloc.start()
    saver(RunCounters(1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.nbytes / 4
    (path,) = checkpoints.list_checkpoints(tmp_path)
    assert np.array_equal(checkpoints.Checkpoint.open(path).experience(0)["frames.0"], frames)


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("checkpoint.json", '{"format": 3}', "format 3.*Upgrade"),
        ("checkpoint.json", '{"format": 1', "damaged"),
        ("checksums.json", '{"format": 1', "damaged"),
        ("policy.safetensors", "short", "damaged"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_says_why(tmp_path, save, name, contents, cause):
    save(1)
    (path,) = checkpoints.list_checkpoints(tmp_path)
    (path / name).write_text(contents)
    with pytest.raises(RollcastError, match=cause):
        _ = checkpoints.Checkpoint.open(path).weights


def damage(file):
    """Change a file's contents, and leave it well formed."""
    data = file.read_bytes()
    if file.suffix == ".json":
        file.write_bytes(data.replace(b'"episodes": ', b'"episodes": 1'))
    else:
        start = 8 + int.from_bytes(data[:8], "little")
        kept = start + (len(data) - start) // 4
        file.write_bytes(data[:kept].ljust(len(data), b"\0"))
    assert file.read_bytes() != data


def resume(cli, run, steps, status=0):
    words = "--resume", run, f"training.steps={steps}", "executor=debug"
    return cli.run("rollcast", "train", *words, status=status)


@pytest.fixture
def old_run(tmp_path):
    """A DQN run with one checkpoint, at 128 steps, from before there were checksums."""
    return shutil.copytree(ROOT / "tests/compatibility/format-1/dqn-replay", tmp_path / "run")


@pytest.mark.slow
def test_a_change_to_any_file_stops_a_resume_and_the_last_good_checkpoint_is_named(cli, old_run):
    resume(cli, old_run, 160)
    resume(cli, old_run, 192)
    oldest, older, newest = checkpoints.list_checkpoints(old_run / "checkpoints")
    for name in ("checkpoint.json", "policy.safetensors", "learner.safetensors"):
        file = newest / name
        whole = file.read_bytes()
        damage(file)
        error = resume(cli, old_run, 224, status=1)
        assert f"{newest} is damaged: {name} does not match" in error
        assert f"The last good checkpoint is {older}" in error
        file.write_bytes(whole)

    damage(newest / "replay/env-1.safetensors")
    with pytest.raises(RollcastError, match=r"replay/env-1\.safetensors does not match"):
        checkpoints.Checkpoint.open(newest).experience(1)
    (newest / "replay/env-1.safetensors").unlink()
    assert checkpoints.Checkpoint.open(newest).replay_envs == 2
    with pytest.raises(RollcastError, match=f"env-1.*The last good checkpoint is {older}"):
        checkpoints.Checkpoint.open(newest).experience(1)

    damage(newest / "policy.safetensors")
    damage(older / "learner.safetensors")
    with pytest.raises(RollcastError, match=f"The last good checkpoint is {oldest}"):
        load_policy(old_run)
    for bad in (older, newest):
        bad.rename(cli.folder / bad.name)
    assert "resumed      at 128 steps" in resume(cli, old_run, 160)


def test_a_checkpoint_without_checksums_is_checked_against_the_hash_of_its_weights(cli, old_run):
    (checkpoint,) = checkpoints.list_checkpoints(old_run / "checkpoints")
    damage(checkpoint / "learner.safetensors")
    error = resume(cli, old_run, 160, status=1)
    assert "learner.safetensors does not match" in error
    assert "The run has no good checkpoint" in error
    assert "is damaged" in cli.train("agent=dqn", f"init_from={old_run}", status=1).output


def test_a_policy_without_checksums_is_checked_against_the_learners_weights(old_run):
    (checkpoint,) = checkpoints.list_checkpoints(old_run / "checkpoints")
    damage(checkpoint / "policy.safetensors")
    with pytest.raises(RollcastError, match=r"policy\.safetensors does not match"):
        load_policy(old_run)
