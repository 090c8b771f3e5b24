"""What the releases stored still opens whole. `write_fixtures.py` says how it was written."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import yaml
from configs import make_config
from processes import Run
from stored_rounds import replaying_round

from rollcast.accel.fpga.manifest import read_manifest
from rollcast.envserver.local.factory import describe
from rollcast.experiments import load_policy

STORED = Path(__file__).with_name("format-1")
RUNS = "ppo-normalized", "ppo-recurrent", "dqn-replay", "sac", "dict-observation"
LATER = STORED.with_name("format-1-later")
LATER_RUNS = "ppo-gru", "reinforce", "pqn", "rainbow", "td3", "tqc", "crossq"
NOISY = {"sac": 0.25, "tqc": 0.25, "crossq": 0.25, "rainbow": 0.7}
"""These losses draw other noise than a release did, and may be off by this share of the change."""
OWN_NETWORK = "own-network"
"""It has a batch norm and dropout, which did nothing in that release, and now train."""
each_run = pytest.mark.parametrize("name", [*RUNS, *LATER_RUNS])
each_and_own = pytest.mark.parametrize("name", [*RUNS, *LATER_RUNS, OWN_NETWORK])


def folder_of(name):
    return (LATER if name in LATER_RUNS else STORED) / name


@pytest.fixture
def run(tmp_path, name):
    return Run(shutil.copytree(folder_of(name), tmp_path / name))


@pytest.fixture
def expected(name):
    return json.loads(folder_of(name).with_suffix(".json").read_text())


@pytest.mark.slow
@each_and_own
def test_a_run_opens_and_acts_as_it_did(run, name, expected):
    commit = run.read("origin.json")["starts"][0]["rollcast_git"]["commit"]
    assert commit.startswith("60b8d1b" if name in LATER_RUNS else "04dc276")
    policy = load_policy(run.path)
    state = None
    for step in expected["steps"]:
        action, state = policy.predict(step["observation"], state, deterministic=True)
        np.testing.assert_allclose(action, step["action"], atol=1e-4)
        for key, memory in step["state"].items():
            np.testing.assert_allclose(state[key], memory, atol=1e-4)


@pytest.mark.slow
@each_and_own
def test_a_run_tests_the_same(cli, run):
    stored = run.read("test-results.json")
    assert "results are in" in cli.run("rollcast", "test", run.path)
    fresh = run.read("test-results.json")
    for key in ("returns", "mean_return"):
        assert fresh.pop(key) == pytest.approx(stored.pop(key), rel=1e-4)
    del stored["key"], stored["format"]
    assert stored.items() <= fresh.items()


@pytest.mark.slow
@each_run
def test_a_run_resumes_to_the_same_weights(cli, run, name, expected):
    before = run.checkpoint.state["parameters"]
    progress = run.progress
    episodes = run.episodes

    with replaying_round(name):
        cli.run("rollcast", "train", "--resume", run.path, "training.steps=160", "executor=debug")
    after = run.checkpoint.state["parameters"]
    if name in NOISY:
        error = np.linalg.norm(after - expected["resumed"])
        assert error < NOISY[name] * np.linalg.norm(before - expected["resumed"])
    else:  # close rather than equal, since another CPU rounds differently
        np.testing.assert_allclose(after, expected["resumed"], atol=1e-4)
    assert abs(after - before).max() > 5e-3
    assert run.summary["steps"] == 160
    assert run.episodes[: len(episodes)] == episodes
    for old, kept in zip(progress, run.progress, strict=False):
        assert old.items() <= kept.items()


@pytest.mark.parametrize("name", [OWN_NETWORK])
def test_a_run_that_saved_no_buffers_resumes_with_them_as_built(cli, run):
    before = run.checkpoint.state
    cli.run("rollcast", "train", "--resume", run.path, "training.steps=160", "executor=debug")
    after = run.checkpoint.state
    assert after["optimizer.steps"] == before["optimizer.steps"] + 4
    assert 5e-3 < abs(after["parameters"] - before["parameters"]).max() < 0.1
    (batches,) = (after[key] for key in after if key.endswith("num_batches_tracked"))
    assert batches == 4


def test_each_run_exports(shell, subtests):
    for name in RUNS:
        shutil.copytree(STORED / name, shell.folder / name)
    shell.export_each(RUNS)
    for name in RUNS:
        with subtests.test(name):
            expected = json.loads((STORED / f"{name}.json").read_text())
            assert_onnx_is_as_expected(shell.folder / f"{name}.onnx", expected)


def assert_onnx_is_as_expected(file, expected):
    session = onnxruntime.InferenceSession(file)
    assert expected["onnx_metadata"].items() <= session.get_modelmeta().custom_metadata_map.items()
    first = expected["steps"][0]
    observation = first["observation"]
    given = {"observation": observation, "episode_start": [True] * 16, "state": np.zeros((16, 8))}
    if isinstance(observation, dict):
        given |= {f"observation.{key}": leaf for key, leaf in observation.items()}
    dtypes = {"tensor(float)": np.float32, "tensor(int32)": np.int32, "tensor(bool)": bool}
    inputs = {x.name: np.array(given[x.name], dtypes[x.type]) for x in session.get_inputs()}
    np.testing.assert_allclose(session.run(["action"], inputs)[0], first["action"], atol=1e-4)


@pytest.mark.slow
@each_run
def test_a_run_is_reported_on_and_repeated(cli, run):
    (row,) = json.loads(cli.run("rollcast", "info", run.path, "--format=json"))
    assert (row["state"], row["steps"]) == ("1 done", 128)
    assert row["return"] == pytest.approx(run.summary["mean_return"])
    assert row["test"] == run.read("test-results.json")["mean_return"]
    assert json.loads(cli.run("rollcast", "profile", run.path, "--json"))["rounds"] == 3
    repeated = cli.train("--config-path", run.path)
    old, new = (yaml.safe_load((x.path / "config.yaml").read_text()) for x in (run, repeated))
    assert old["agent"].items() <= new["agent"].items()
    for key, array in run.checkpoint.state.items():
        assert repeated.checkpoint.state[key].shape == array.shape
    assert repeated.progress[-1]["train/n_updates"] == run.progress[-1]["train/n_updates"]


def test_a_search_goes_on_after_its_trials(shell):
    search = Run(shutil.copytree(LATER / "search", shell.folder / "search"))
    before = search.read("search.json")["trials"]
    shell.run("rollcast", "tune", "--resume", search.path, "tune.trials=3")
    after = search.read("search.json")["trials"]
    assert after[:2] == before[:2]
    assert {trial["folder"]: trial["state"] for trial in after}["trial-2"] == "done"


@pytest.mark.slow
def test_a_sweep_resumes_with_the_job_that_it_lacks(cli):
    sweep = shutil.copytree(STORED / "sweep", cli.folder / "sweep")
    output = cli.run("rollcast", "train", "--resume", sweep, "executor=debug")
    assert output.count("starting") == 1
    assert output.count("1 done") == 2
    assert Run(sweep / "config-1/replica-0").progress[-1]["train/n_updates"] == "16.0"


def test_a_config_that_names_a_wrapper_by_its_import_path_makes_its_environment():
    environment = make_config({"config_path": str(STORED / "pong-config.yaml")}).environment
    assert environment.wrappers == ["rollcast.envserver.envs.pong:FrameDifferences"]
    assert np.prod(describe(environment.recipe).observation_space.shape) == 6400


def test_a_mapping_and_a_manifest_are_read(tmp_path):
    layout = make_config({"layout.mapping": str(STORED / "mapping.json")}).layout
    assert (layout.envs, layout.ranks, layout.inference) == ("inline", 1, "cpu")
    shutil.copy(STORED / "top.manifest.json", tmp_path)
    (tmp_path / "top.hw.xclbin").touch()
    manifest = read_manifest(tmp_path / "top.hw.xclbin")
    assert (manifest.kernel, manifest.batch, manifest.inputs) == ("top", 4, 4)
