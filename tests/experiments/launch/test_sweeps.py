"""Listing, checking, running and resuming a sweep's jobs."""

import json
import signal

import pytest
import yaml
from processes import ALONE, Run, until

from rollcast.experiments.config.files import expand_files
from rollcast.experiments.config.overrides import parse, sweep_points
from rollcast.experiments.launch.jobs import list_jobs
from rollcast.experiments.reports.comparison import compare
from rollcast.experiments.reports.studies import find_studies
from rollcast.runtime.errors import RollcastError


def test_a_sweep_is_the_cross_product_and_has_a_limit():
    points = sweep_points(["a=1,2", "b=[1,2],[3]", "c='p,q'", "d=é"])
    assert [parse(words) for words in points][1] == {"a": 1, "b": [3], "c": "p,q", "d": "é"}
    assert len(points) == 4
    with pytest.raises(RollcastError, match="10,000 jobs"):
        sweep_points(["a=range(1000000000000)"])


def test_a_sweep_that_would_repeat_a_seed_is_refused():
    with pytest.raises(RollcastError, match="same run, with seed 1"):
        list_jobs([("", {"seed": seed, "num_replicas": 2}) for seed in (0, 1)])


def test_noop_checks_every_job_and_starts_nothing(cli):
    jobs = "-m", "agent=ppo,dqn", "agent.epochs=2", "environment.id=CartPole-v1,CartPool-v1"
    output = cli.run(*ALONE, *jobs, "num_replicas=2", "executor=noop", status=1)
    counts = map(output.count, ("can start", "no key agent.epochs", "Did you mean CartPole"))
    assert list(counts) == [2, 4, 2] and not (cli.folder / "runs").exists()


def test_a_failed_job_stops_no_other_and_only_it_is_run_again(shell, cli):
    source = "import gymnasium, os\ndef make(needs):\n    os.stat(needs)\n"
    source += "    return gymnasium.make('CartPole-v1')"
    (shell.folder / "my.py").write_text(source)
    jobs = (
        "-m",
        "environment.id=my.py:make",
        "environment.kwargs.needs=later,my.py",
        "num_replicas=2",
        "seed=5",
    )
    output = shell.run(
        *ALONE, *jobs, "agent.epochs=1", "training.steps=1024", "layout.envs=inline", status=1
    )
    assert "2 failed" in output and "2 done" in output and "FileNotFoundError" in output
    (folder,) = shell.folder.glob("runs/default/*/*")
    done = Run(folder / "config-1/replica-1")
    before = (done.path / "summary.json").stat().st_mtime_ns
    assert yaml.safe_load((done.path / "config.yaml").read_text())["seed"] == 6

    (shell.folder / "later").touch()
    assert cli.run(*ALONE, "--resume", folder, "executor=debug").count("2 done") == 2
    assert (done.path / "summary.json").stat().st_mtime_ns == before
    assert (
        Run(folder / "config-0/replica-1").summary["weights_sha256"]
        == done.summary["weights_sha256"]
    )
    assert cli.run("rollcast", "test", "--episodes=3").count("results are in") == 4
    assert "holds 4 runs" in cli.run("rollcast", "profile", folder, status=1)
    for slip in ("training.steps=9", "executor.nodez=2"):
        assert "error: " in cli.run(*ALONE, "--resume", folder, slip, status=1)
    assert "The curves are in" in cli.run("rollcast", "info")
    rows = json.loads(cli.run("rollcast", "info", "--format=json"))
    assert [(row["runs"], row["steps"]) for row in rows] == [(2, 1024)] * 2 and rows[0][
        "test ci95"
    ] >= 0


def test_ctrl_c_saves_the_running_jobs_and_leaves_the_rest_queued(shell):
    endless = "training.steps=null", "training.target_return=null", "layout.envs=inline"
    command = shell.start(*ALONE, "num_replicas=2", "executor.cpus=999", *endless, "run_dir=sweep")
    until((shell.folder / "sweep/config-0/replica-0/progress.csv").exists)
    assert (
        compare(find_studies([str(shell.folder / "sweep")]), "steps", None)[0]["state"]
        == "1 queued, 1 running"
    )
    command.send_signal(signal.SIGINT)
    assert "1 queued, 1 stopped" in command.finish(130)


@pytest.mark.slow
@pytest.mark.parametrize("seed", ['"3"', "3.0", "${testing.episodes}"])
def test_a_dry_run_and_a_sweep_read_the_seed_as_a_run_does(cli, seed):
    text = f'seed: {seed}\nnum_replicas: "1"\ntesting: {{episodes: 3}}'
    (cli.folder / "mine.yaml").write_text(text)
    assert "can start" in cli.run(*ALONE, "--config-path=mine.yaml", "executor=noop")
    assert "seed 3" in cli.train("--config-path=mine.yaml", "training.steps=1").output
    settings = expand_files({"config_path": cli.folder / "mine.yaml", "num_replicas": "2"})
    assert [job.settings["seed"] for job in list_jobs([("", settings)])] == [3, 4]


@pytest.mark.parametrize(
    "overrides",
    [
        "seed=-1",
        "num_replicas=0",
        "environment.servers=[127.0.0.1:1] environment.kwargs.g=2",
        "environment.servers=[127.0.0.1:1] layout.envs=inline",
        "environment.python=python3 layout.envs=inline",
        "environment.count=7 environment.group_size=2",
        "run_dir=taken",
        "run_dir=swept num_replicas=2",
    ],
)
def test_a_dry_run_refuses_what_a_run_refuses_in_the_same_words(cli, overrides):
    (cli.folder / "taken/checkpoints").mkdir(parents=True)
    (cli.folder / "swept/config-0").mkdir(parents=True)
    error = cli.run(*ALONE, *overrides.split(), status=1)
    assert error.startswith("error: ")
    assert cli.run(*ALONE, *overrides.split(), "executor=noop", status=1).endswith(error)
