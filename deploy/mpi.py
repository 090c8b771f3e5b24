"""Joins the ranks that a launcher started, or starts some."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Sequence

from rollcast.learner.collective import MpiWorld
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import when_parent_goes

_WORLD_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_OUR_LAUNCH = "ROLLCAST_LAUNCHED"


def join_world() -> MpiWorld | None:
    """Return the ranks that this process is one of, or None if it was started alone."""
    launched = next((int(os.environ[name]) for name in _WORLD_SIZES if name in os.environ), 1)
    if launched == 1:
        return None
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        os.environ.setdefault("MPI4PY_MPIABI", "openmpi")
    world = MpiWorld()
    if world.size != launched:
        raise RollcastError(
            f"The launcher started {launched} ranks, but MPI sees {world.size}, so each would "
            f"train alone. Use {_mpiexec()}, or `srun --mpi=pmi2`."
        )
    if os.environ.pop(_OUR_LAUNCH, None) and world.rank == 0:  # it gets the launcher's input
        when_parent_goes(lambda: os.kill(os.getpid(), signal.SIGTERM))
    return world


def launch(ranks: int, overrides: Sequence[str]) -> int:
    """Train on `ranks` ranks of this machine, and return their exit status."""
    environment = os.environ | {_OUR_LAUNCH: "1"}
    if sys.stdout.isatty():  # the ranks' own output is a pipe
        columns = str(shutil.get_terminal_size().columns)
        environment |= {"TTY_COMPATIBLE": "1", "COLUMNS": columns}
    learner = [sys.executable, "-P", "-m", "rollcast.cli.main", "learner", *overrides]
    # A session of its own, or the terminal's Ctrl-C and ours would make the two that mean "kill".
    with subprocess.Popen(
        [_mpiexec(), "-n", str(ranks), *learner],
        stdin=subprocess.PIPE,
        env=environment,
        start_new_session=True,
    ) as launcher:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: launcher.send_signal(number))
        return launcher.wait()


def _mpiexec() -> str:
    """Prefer the launcher that was installed with this package's MPI library."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if found := shutil.which("mpiexec", path=path):
        return found
    raise RollcastError("There is no mpiexec. Install one with `pip install mpich`.")
