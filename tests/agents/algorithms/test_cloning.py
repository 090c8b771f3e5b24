"""Recording a data set, cloning it, and going on from the clone."""

import json
import shutil

import h5py
import minari
import numpy as np
import pytest
from full_disk import files_limited_to
from processes import ENVS, InProcess

from rollcast.agents.data.dataset_writer import new_dataset
from rollcast.agents.data.datasets import Episode, read_dataset
from rollcast.agents.data.tables import TableConfig
from rollcast.envserver.local.factory import describe
from rollcast.envserver.recipe import Recipe
from rollcast.experiments import load_policy
from rollcast.runtime.errors import RollcastError

PENDULUM = Recipe("Pendulum-v1")
QUICK = "agent.hidden=[32]", "agent.minibatch=64", "agent.lr=1e-2", "agent.unroll=16"


def episodes_in(name, description):
    return read_dataset(name, description, TableConfig(), True)[0]


def rule(observation):
    return np.clip(3 * observation[..., 1:2] - 0.1 * observation[..., 2:], -2, 2)


def observations(count, seed):
    return (np.random.default_rng(seed).uniform(-1, 1, (count, 3)) * [1, 1, 8]).astype("f4")


@pytest.fixture(scope="module")
def demonstrations(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "my demos"
    with new_dataset(folder, describe(PENDULUM), None, "a rule") as add:
        for seed in range(5):
            seen = observations(201, seed)
            add(Episode((seen,), (rule(seen[:-1]),), np.zeros(200), False, True))
    return folder


@pytest.fixture(scope="module")
def clone(demonstrations, tmp_path_factory):
    cli = InProcess(tmp_path_factory.mktemp("clone"))
    dataset = f"agent.dataset={demonstrations}"
    return cli.train("agent=bc", "environment=pendulum", dataset, *QUICK, "training.steps=1024")


def error_of(run):
    seen = observations(200, seed=9)
    return abs(
        load_policy(run.path).predict(seen, deterministic=True)[0].clip(-2, 2) - rule(seen)
    ).mean()


def test_a_clone_acts_as_its_teacher_does(clone):
    assert abs(rule(observations(200, 9))).mean() > 1
    assert error_of(clone) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "sac", "tqc"])
def test_another_agent_goes_on_from_the_clone(cli, clone, agent):
    words = f"agent={agent} environment=pendulum agent.unroll=8 agent.minibatch=64 agent.lr=1e-4"
    early = [] if agent == "ppo" else ["agent.warmup_steps=32"]
    run = cli.train(*words.split(), *early, f"init_from={clone.path}", "training.steps=64")
    assert "for init_from: " in run.output and "hidden=[32]" in run.output
    assert float(run.progress[-1]["train/n_updates"]) > 0
    assert error_of(run) < 0.25


@pytest.mark.slow
def test_an_agent_with_no_network_of_the_clones_is_refused(cli, clone):
    run = cli.train("agent=td3", "environment=pendulum", f"init_from={clone.path}", status=1)
    assert "no network 'actor' of that shape" in run.output


@pytest.mark.slow
def test_a_clone_resumes_and_is_tested_without_its_data(cli, demonstrations):
    copied = shutil.copytree(demonstrations, cli.folder / "demos")
    words = "agent=bc", "environment=pendulum", "agent.dataset=demos", *QUICK
    whole = cli.train(*words, "training.steps=256")
    part = cli.train(*words, "training.steps=128", "agent.schedule_steps=256")
    cli.run("rollcast", "train", "--resume", part.path, "training.steps=256", "executor=debug")
    assert part.summary["weights_sha256"] == whole.summary["weights_sha256"]
    shutil.rmtree(copied)
    assert cli.score(whole, 2) < 0


def test_two_ranks_clone(shell, demonstrations):
    words = "agent=bc environment=pendulum layout.ranks=2 layout.envs=inline layout.actors=1"
    dataset = f"agent.dataset={demonstrations}"
    assert error_of(shell.train(*words.split(), dataset, *QUICK, "training.steps=1024")) < 0.15


@pytest.mark.slow
def test_minari_reads_what_a_test_records(cli):
    run = cli.train("training.steps=256", "agent.lr=1e-9")  # so that the pole falls
    said = cli.run("rollcast", "test", run.path, "--record", "out/cart", "--episodes", 13)
    dataset = minari.MinariDataset(cli.folder / "out/cart/data")
    assert f"Recorded 13 episodes, of {dataset.total_steps:,} steps" in said
    assert dataset.recover_environment().spec.id == "CartPole-v1"
    policy = load_policy(run.path)
    for episode in dataset:
        assert (
            policy.predict(episode.observations[:-1], deterministic=True)[0] == episode.actions
        ).all()
        assert episode.terminations.tolist() == [False] * (len(episode) - 1) + [True]
        cart, _, pole, _ = abs(episode.observations[-1])
        assert cart > 2.4 or pole > 0.209  # the last observation is from before the reset
    again = cli.run("rollcast", "test", run.path, "--record", "out/cart", status=1)
    assert "is in use" in again
    wrong = cli.train("agent=bc", "environment=acrobot", "agent.dataset=out/cart", status=1)
    assert "Give environment.id=CartPole-v1" in wrong.output


@pytest.mark.slow
@pytest.mark.parametrize(
    "environment",
    [
        ["environment.id={}:Echo", "environment.kwargs={{observes:tree,takes:parts}}"],
        ["environment.id={}:Recall", "environment.kwargs.masked=info"],
        ["environment.id={}:Counter", "environment.wrappers=['FrameStackObservation(3)']"],
    ],
    ids=["trees", "masks", "stacks"],
)
def test_any_recording_can_be_cloned(cli, environment):
    words = [word.format(ENVS) for word in environment]
    teacher = cli.train(*words, "agent.unroll=4", "agent.epochs=1", "training.steps=32")
    cli.run("rollcast", "test", teacher.path, "--record", "demos", "--episodes", 4)
    run = cli.train(
        *words,
        "agent=bc",
        "agent.dataset=demos",
        "agent.unroll=2",
        "agent.minibatch=16",
        "training.steps=96",
    )
    losses = [float(row["train/policy_loss"]) for row in run.progress]
    assert losses[-1] < losses[0]


def test_a_data_set_that_minari_wrote_is_read_by_its_id(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    seen = observations(4, 0).astype("f8")
    buffer = minari.data_collector.EpisodeBuffer(
        observations=seen,
        actions=rule(seen[:-1]),
        rewards=[1, 2, 3],
        terminations=[False] * 3,
        truncations=[False] * 3,
    )
    with pytest.warns(UserWarning):
        minari.create_dataset_from_buffers("lab/swing-v1", [buffer], "Pendulum-v1")
    for name in (
        "lab/swing-v1",
        tmp_path / "lab/swing-v1/data",
        tmp_path / "lab/swing-v1/data/main_data.hdf5",
    ):
        (episode,) = episodes_in(str(name), describe(PENDULUM))
        np.testing.assert_allclose(episode.frames[0][:, 0], seen)
        np.testing.assert_allclose(episode.recorded["action"][:, 0], rule(seen[:-1]), 1e-6)
        assert episode.truncated[:, 0].tolist() == [False, False, True]


def without_spaces(data):
    metadata = json.loads((data / "metadata.json").read_text())
    del metadata["action_space"]
    (data / "metadata.json").write_text(json.dumps(metadata))


def observing(space):
    def damage(data):
        metadata = json.loads((data / "metadata.json").read_text())
        metadata["observation_space"] = json.dumps(space)
        (data / "metadata.json").write_text(json.dumps(metadata))

    return damage


def with_nan(data):
    with h5py.File(data / "main_data.hdf5", "a") as file:
        file["episode_1/actions"][3] = np.nan


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "There is no Minari data set"),
        (lambda data: (data / "main_data.hdf5").write_bytes(b"half"), "Cannot read the data set"),
        (lambda data: (data / "metadata.json").write_text("{"), "Cannot read the data set"),
        (without_spaces, "does not list its spaces"),
        (observing({"type": "Graph"}), "Graph. Give a data set whose spaces"),
        (
            observing({"type": "Text", "max_length": 3, "min_length": 1, "charset": "a"}),
            "has the observations Text",
        ),
        (with_nan, "episode 1's actions are not all finite"),
    ],
)
def test_a_damaged_data_set_is_named(demonstrations, tmp_path, damage, message):
    copied = shutil.copytree(demonstrations, tmp_path / "copy")
    damage(copied / "data")
    with pytest.raises(RollcastError, match=message):
        episodes_in(str(copied), describe(PENDULUM))


def test_a_data_set_whose_end_is_zeroed_is_refused_or_read_rightly(tmp_path):
    description = describe(PENDULUM)
    seen = observations(3001, seed=0)
    with new_dataset(tmp_path, description, None, "a rule") as add:
        add(Episode((seen,), (rule(seen[:-1]),), np.ones(3000), True, False))
    file = tmp_path / "data/main_data.hdf5"
    whole = file.read_bytes()
    for zeroed in range(1, len(whole), 997):
        file.write_bytes(whole[:-zeroed] + bytes(zeroed))
        try:
            (episode,) = episodes_in(str(tmp_path), description)
        except RollcastError as error:
            assert "Copy or record it again" in str(error)
        else:
            assert episode.terminated[-1] and episode.reward.all(), zeroed
            np.testing.assert_array_equal(episode.frames[0][:, 0], seen)


def test_a_recording_that_fills_the_disk_says_so_and_leaves_nothing(tmp_path):
    seen = observations(20_001, seed=0)
    with (
        files_limited_to(2 << 20),
        pytest.raises(RollcastError, match=r"Cannot write .*: File too large\. Free"),
        new_dataset(tmp_path, describe(PENDULUM), None, "a rule") as add,
    ):
        for _ in range(10):
            add(Episode((seen,), (rule(seen[:-1]),), np.ones(20_000), False, True))
    assert not list(tmp_path.iterdir())


def test_cloning_asks_for_a_data_set(cli):
    assert "Give agent.dataset a CSV" in cli.train("agent=bc", status=1).output
