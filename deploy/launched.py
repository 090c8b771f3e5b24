"""Tells whether a launcher started this process as one of its ranks. It imports nothing heavy."""

import os
import sys
from contextlib import suppress
from pathlib import Path


def launched_ranks() -> int | None:
    """Return how many ranks a launcher says that it started, if one started this process."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return int(os.environ["OMPI_COMM_WORLD_SIZE"])
    has_pmi = "PMI_SIZE" in os.environ
    size = int(os.environ.get("PMI_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1)
    if has_pmi and "MPI_LOCALNRANKS" in os.environ:  # MPICH's mpirun sets this, and srun does not
        return size
    # srun may give PMI's variables to any program, and a shell passes them on to its commands.
    is_task = "SLURM_JOB_ID" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(
        os.getpid()
    )
    if size == 1:
        return 1 if has_pmi and is_task and Path(sys.argv[0]).name == "learner" else None
    return None if not is_task and _in_srun_terminal() else size


def _in_srun_terminal() -> bool:
    """Return whether this process is in a `srun --pty` terminal, and not only has its variables."""
    with suppress(OSError), Path(os.ctermid()).open("rb"):
        return "SLURM_PTY_PORT" in os.environ
    return False
