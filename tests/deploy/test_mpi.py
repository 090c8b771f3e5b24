"""Ranks under an MPI other than the one that is installed with Rollcast."""

import pytest
from small_runs import SMALL


@pytest.mark.needs("openmpi-bin")
def test_open_mpi_makes_one_world_and_a_mismatch_is_caught(shell):
    flags = ("--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2)
    run = shell.train(*SMALL, "training.steps=64", launcher=("mpirun.openmpi", *flags, "learner"))
    assert (run.summary["ranks"], run.summary["steps"]) == (2, 64)
    mixed = shell.run("mpirun", "-n", 2, "learner", status=1, MPI4PY_MPIABI="openmpi")
    assert "started 2 ranks, but MPI sees 1" in mixed
    assert not (shell.folder / "runs").exists()
