"""A project folder that is moved or copied keeps working."""

import shutil

import pytest
from processes import ALONE, EXAMPLES, InProcess, Run

OWN_CODE = (
    *("environment.id=code/my_env.py:Corridor", "agent=code/own.py:Own", "agent.epochs=1"),
    *("environment.wrappers=[code/own.py:Wrapped]", "agent.unroll=8", "agent.minibatch=32"),
    *("agent.schedule_steps=256", "executor=debug"),
)
OWN = """
import gymnasium
from rollcast.agents import PPO
class Own(PPO): pass
class Wrapped(gymnasium.Wrapper): pass
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "here/project"
    (folder / "code").mkdir(parents=True)
    shutil.copy(EXAMPLES / "my_env.py", folder / "code")
    (folder / "code/own.py").write_text(OWN)
    return InProcess(folder)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["moved", "copied", "moved from an older release"])
def test_a_project_tests_and_resumes_its_runs_somewhere_else(project, tmp_path, how):
    project.run(*ALONE, *OWN_CODE, "training.steps=128")
    unbroken = project.train(*OWN_CODE, "training.steps=256").summary
    there = InProcess(shutil.copytree(project.folder, tmp_path / "far/away/clone"))
    if how != "copied":
        shutil.rmtree(project.folder)
    (run,) = (Run(file.parent) for file in there.folder.glob("runs/**/config.yaml"))
    if "older" in how:
        (run.path / "location.json").unlink()
    there.run("rollcast", "test", run.path, "--episodes", 1)
    assert there.train("--config-path", run.path).summary["steps"] == 128
    there.run(*ALONE, "--resume", run.path, "executor=debug", "training.steps=256")
    assert (run.summary["exact"], run.summary["weights_sha256"]) == (
        None,  # and not False: the code has moved, but is the same
        unbroken["weights_sha256"],
    )
    assert str(project.folder) not in (run.path / "config.yaml").read_text()


def test_a_run_that_is_moved_alone_keeps_the_files_that_it_was_trained_with(project, tmp_path):
    run = project.train(*OWN_CODE, "training.steps=64")
    moved = shutil.move(run.path, tmp_path / "archived")
    (tmp_path / "code").mkdir()
    (tmp_path / "code/my_env.py").write_text("raise SystemExit('another file of the same name')")
    InProcess(tmp_path).run("rollcast", "test", moved, "--episodes", 1)


@pytest.mark.slow
def test_a_moved_sweep_runs_its_unfinished_jobs(project, tmp_path):
    project.run(*ALONE, *OWN_CODE, "training.steps=64", "num_replicas=2", "run_dir=sweep")
    shutil.rmtree(project.folder / "sweep/config-0/replica-1")
    there = shutil.move(project.folder, tmp_path / "moved")
    InProcess(tmp_path).run(*ALONE, "--resume", there / "sweep")
    assert Run(there / "sweep/config-0/replica-1").summary["steps"] == 64
