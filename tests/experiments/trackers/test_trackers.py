"""The real libraries: Weights & Biases offline, and MLflow on a local store."""

import json
import socket

import pytest
from mlflow import MlflowClient
from processes import ALONE, Run
from small_runs import RankInProcess
from wandb.proto.wandb_internal_pb2 import Record

from rollcast.experiments.trackers import supervisor
from rollcast.experiments.trackers.follower import Follower

SETTINGS = "agent.epochs=1", "layout.envs=inline", "layout.workers=null"


@pytest.fixture
def store(shell, monkeypatch):
    """Keeps both libraries to this test's folder."""
    uri = f"sqlite:///{shell.folder}/mlflow.db"
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    shell.environment |= {
        "MLFLOW_TRACKING_URI": uri,
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{
            f"WANDB_{kind}_DIR": str(shell.folder / "wandb") for kind in ("CACHE", "DATA", "CONFIG")
        },
    }
    return uri


def wandb_records(file):
    """Read a LevelDB log: after a header of 7 bytes, chunks that never cross a block of 32 KiB."""
    data = file.read_bytes()
    place = 7
    record = b""
    while (place := place + (left if (left := -place % 32768) < 7 else 0)) < len(data):
        length = int.from_bytes(data[place + 4 : place + 6], "little")
        record += data[place + 7 : place + 7 + length]
        if data[place + 6] in (1, 4):  # a whole record, or its last part
            yield Record.FromString(record)
            record = b""
        place += 7 + length


def test_both_get_the_settings_each_row_once_and_the_policy_in_one_run(shell, store):
    half = "training.steps=4096", "agent.schedule_steps=8192"
    run = shell.train(*SETTINGS, "trackers=[wandb,mlflow]", *half)
    output = run.output + shell.run(*ALONE, "--resume", run.path, "training.steps=8192")
    assert "does not have all" not in output
    assert run.summary["exact"]
    steps = sorted({int(row["time/total_timesteps"]) for row in run.progress})

    client = MlflowClient(store)
    (tracked,) = client.search_runs(
        [client.get_experiment_by_name("rollcast-default").experiment_id]
    )
    assert (tracked.info.status, tracked.data.params["agent.epochs"]) == ("FINISHED", "1")
    assert tracked.data.tags["resumed.training.steps"] == "8192"
    history = client.get_metric_history(tracked.info.run_id, "time/iterations")
    assert sorted(point.step for point in history) == steps
    (policy,) = shell.folder.glob("**/artifacts/policy/policy.safetensors")
    assert policy.read_bytes() == (run.checkpoint.path / "policy.safetensors").read_bytes()

    files = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    assert [file.stem for file in files] == [f"run-{run.read('tracker-wandb.json')['id']}"] * 2
    records = [record for file in files for record in wandb_records(file)]
    assert [x.history.step.num for x in records if x.HasField("history")] == steps
    settings = {item.key: item.value_json for x in records for item in x.config.update}
    assert json.loads(settings["agent.epochs"]) == 1
    contents = {entry.path for x in records for entry in x.artifact.manifest.contents}
    assert "policy.safetensors" in contents


def test_mlflows_default_store_is_found_from_another_folder_or_else_made_anew(shell, store):
    del shell.environment["MLFLOW_TRACKING_URI"]
    run = shell.train(*SETTINGS, "trackers=[mlflow]", "training.steps=1024")
    first = run.read("tracker-mlflow.json")["id"]
    shell.run("env", "-C", run.path, *ALONE, "--resume", ".", "training.steps=2048")
    assert MlflowClient(store).get_run(first).data.metrics["time/total_timesteps"] == 2048

    other = f"sqlite:///{shell.folder}/other.db"
    shell.run(*ALONE, "--resume", run.path, MLFLOW_TRACKING_URI=other)
    second = run.read("tracker-mlflow.json")["id"]
    history = MlflowClient(other).get_metric_history(second, "time/iterations")
    assert {x.step for x in history} == {int(x["time/total_timesteps"]) for x in run.progress}


@pytest.mark.slow
def test_what_is_deleted_in_mlflow_stays_deleted_and_tracking_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    (tmp_path / "progress.csv").write_text("time/total_timesteps,loss\n10,3\n20,2\n")
    client = MlflowClient()

    def tracked_by(follower):
        follower.send(is_over=False)
        run = client.get_run(Run(tmp_path).read("tracker-mlflow.json")["id"]).info
        assert [x.value for x in client.get_metric_history(run.run_id, "loss")] == [3, 2]
        return run

    def started():
        return Follower("mlflow", tmp_path, {"experiment": "maze"})

    client.delete_experiment(client.create_experiment("rollcast-maze"))
    first = tracked_by(started())
    client.delete_run(first.run_id)
    resumed = started()
    second = tracked_by(resumed)
    assert client.get_experiment(second.experiment_id).name == "rollcast-maze-2"
    client.delete_experiment(second.experiment_id)
    third = tracked_by(resumed)
    (experiment,) = client.search_experiments(filter_string="name LIKE 'rollcast%'")
    assert experiment.name == "rollcast-maze-3"
    assert [x.info.run_id for x in client.search_runs([experiment.experiment_id])] == [third.run_id]


def test_a_tracker_that_never_answers_loses_nothing_and_gets_it_on_a_resume(
    shell, store, monkeypatch
):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        shell.environment["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setattr(supervisor, "_FINISH_S", 3)
        run = RankInProcess(shell).train(*SETTINGS, "trackers=mlflow", "training.steps=2048")
    assert run.summary["steps"] == 2048
    assert "mlflow does not have all of the run: It did not answer in time" in run.output
    shell.environment["MLFLOW_TRACKING_URI"] = store
    shell.run(*ALONE, "--resume", run.path)
    tracked = MlflowClient(store).get_run(Run(run.path).read("tracker-mlflow.json")["id"])
    assert tracked.data.metrics["time/total_timesteps"] == 2048
