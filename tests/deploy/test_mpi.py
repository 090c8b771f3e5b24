"""Joining MPI ranks: under each launcher, with little shared memory, and with a rank that hangs."""

import os
import re
import signal
import sys
import time
from socket import gethostname
from unittest.mock import patch

import pytest
from processes import ENVS, until
from small_runs import SMALL

from rollcast.deploy.launched import launched_ranks
from rollcast.deploy.mpi import launcher_environment
from rollcast.deploy.shared_memory import mapped_files

RANK = ("python", ENVS.with_name("bare_rank.py"))
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "1", "SLURM_TASK_PID": "1", "PMI_SIZE": "1"}
OWN_TASK = STEP | {"SLURM_TASK_PID": str(os.getpid())}
TWO_TASKS = STEP | {"PMI_SIZE": "2", "SLURM_PTY_PORT": "9"}


@pytest.mark.parametrize(
    ("program", "variables", "has_terminal", "ranks"),
    [
        pytest.param("rollcast", STEP, True, None, id="in a shell of srun's"),
        pytest.param("learner", STEP, True, None, id="learner in that shell"),
        pytest.param("learner", STEP | {"MPI_LOCALNRANKS": "1"}, True, 1, id="mpirun from there"),
        pytest.param("rollcast", OWN_TASK, False, None, id="srun rollcast"),
        pytest.param("learner", OWN_TASK, False, 1, id="srun learner"),
        pytest.param("rollcast", TWO_TASKS, True, None, id="in a shell that has two tasks"),
        pytest.param("learner", TWO_TASKS, False, 2, id="a script that srun runs from there"),
    ],
)
def test_only_a_launchers_own_processes_are_ranks(
    monkeypatch, tmp_path, program, variables, has_terminal, ranks
):
    monkeypatch.setattr(sys, "argv", [f"/bin/{program}"])
    monkeypatch.setattr(os, "ctermid", lambda: os.devnull if has_terminal else tmp_path / "none")
    with patch.dict(os.environ, variables, clear=True):
        assert launched_ranks() == ranks


def test_a_new_launcher_gets_settings_but_nothing_of_an_earlier_launchers():
    settings = {"PMIX_MCA_gds": "hash", "SLURM_JOB_ID": "7"}
    with patch.dict(os.environ, settings | {"PMI_FD": "9", "PMIX_RANK": "0"}, clear=True):
        assert launcher_environment() == settings


def test_the_library_that_is_named_is_the_one_that_is_loaded(shell):
    named = {"MPI4PY_LIBMPI": "absent.so", "MPI4PY_MPIABI": "mpich"}
    output = shell.run(*RANK, "average", status=1, OMPI_COMM_WORLD_SIZE=2, **named)
    assert "MPI4PY_LIBMPI is absent.so (absent.so: cannot open" in output


def test_a_rank_that_hangs_is_named_once_and_the_run_goes_on(shell):
    command = shell.start("mpirun", "-n", 3, *RANK, "hang")
    pid = command.wait_for(r"hanging as (\d+)")[1]
    command.wait_for("has kept the other ranks waiting")
    (shell.folder / "go-on").touch()
    output = command.finish()
    assert re.findall("Rank .* has kept", output) == [
        f"Rank 1 (process {pid} on {gethostname()}) has kept"
    ]
    assert output.count("Every rank has answered") == 1
    assert output.count("averaged") == 3


def test_a_rank_that_is_killed_under_mpirun_is_named_with_its_signal(shell):
    command = shell.start("mpirun", "-n", 2, *RANK, "hang")
    pid = int(command.wait_for(r"hanging as (\d+)")[1])
    command.wait_for("has kept the other ranks waiting")  # after this, nothing else is printed
    os.kill(pid, signal.SIGKILL)
    assert command.wait(120) != 0
    (report,) = re.findall("error: Rank.*", command.output)
    assert f"Rank 1 (process {pid} on {gethostname()}) was killed by signal 9" in report


def test_ranks_that_are_killed_as_mpi_starts_leave_no_file(shell):
    command = shell.start("mpirun", "-n", 1, *RANK, "average", ":", "-n", 1, "sleep", 600)

    def mapped():
        return [
            file for rank in command.descendants("bare_rank") for file in mapped_files(rank.pid)
        ]

    (file,) = until(mapped)
    time.sleep(1)  # the rank's watcher looks every few milliseconds
    assert file.exists()
    command.kill()
    shell.assert_nothing_left()
    assert not file.exists()


def with_own_dev_shm(size, script):
    """Return a command that runs `script`, and then lists what it left in a private /dev/shm."""
    mount = f"mount -t tmpfs -o size={size} tmpfs /dev/shm || exit"
    return "unshare", "-m", "sh", "-c", f'{mount}; {script}; echo "left: $(ls /dev/shm)."', "sh"


@pytest.mark.needs(root=True)
def test_ranks_do_without_a_small_dev_shm_and_name_a_full_one(shell):
    output = shell.run(*with_own_dev_shm("1m", '"$@"'), "mpirun", "-n", 2, *RANK, "average")
    assert output.count("averaged") == 2
    assert "left: ." in output

    fill = 'fallocate -l 65000K /dev/shm/mpich_shm_others_0; "$@"'
    output = shell.run(*with_own_dev_shm("64m", fill), "mpirun", "-n", 2, *RANK, "average")
    assert "/dev/shm has 536 kB free" in output
    assert "left: mpich_shm_others_0." in output


@pytest.mark.needs("openmpi-bin")
def test_open_mpi_makes_one_world_and_a_mismatch_is_caught(shell):
    flags = ("--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2)
    run = shell.train(*SMALL, "training.steps=64", launcher=("mpirun.openmpi", *flags, "learner"))
    assert (run.summary["ranks"], run.summary["steps"]) == (2, 64)
    mixed = shell.run("mpirun", "-n", 2, "learner", status=1, MPI4PY_MPIABI="openmpi")
    assert "started 2 ranks, but MPI sees 1" in mixed
    assert not (shell.folder / "runs").exists()
