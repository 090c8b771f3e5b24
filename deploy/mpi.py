"""Joins the MPI ranks that a launcher started, or launches ranks here or on a Slurm allocation."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress

from rollcast.deploy.slurm import srun_options
from rollcast.learner.collective import MpiWorld
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import when_parent_goes
from rollcast.runtime.signals import STOP_SIGNALS, handle_stop_signals

_OUR_LAUNCH = "ROLLCAST_LAUNCHED"
"""Set in the environment of ranks that `launch` started."""


def launched_ranks() -> int | None:
    """Return how many ranks a launcher says that it started, if one started this process."""
    for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if name in os.environ:
            return int(os.environ[name])
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    return tasks if tasks > 1 else None  # a Slurm step with one task may be just a shell


def allocated_nodes() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 1))


def join_world() -> MpiWorld | None:
    """Return the ranks that this process is one of, or None if it was started alone."""
    launched = launched_ranks() or 1
    if launched == 1:
        return None
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        os.environ.setdefault("MPI4PY_MPIABI", "openmpi")
    try:
        world = MpiWorld()
    except (ImportError, RuntimeError) as error:
        raise RollcastError(
            f"Cannot load the launcher's MPI library: {str(error).splitlines()[0]}. Load its "
            f"module, name it in MPI4PY_LIBMPI, or use {mpiexec()}."
        ) from None
    if world.size != launched:
        raise RollcastError(
            f"The launcher started {launched} ranks, but MPI sees {world.size}, so each would "
            f"train alone. Use the mpirun of the library in use (Rollcast's own is {mpiexec()}), "
            "or `srun --mpi=pmi2`."
        )
    # Rank 0 gets the launcher's standard input, which closes if the process in `launch` dies.
    if os.environ.pop(_OUR_LAUNCH, None) and world.rank == 0:
        when_parent_goes(lambda _: os.kill(os.getpid(), signal.SIGTERM))
    return world


def launch(ranks: int, arguments: Sequence[str]) -> int:
    """Run `learner` on `ranks` ranks, and return their exit status."""
    environment = os.environ | {_OUR_LAUNCH: "1"}
    if sys.stdout.isatty():  # the ranks' own output is a pipe
        columns = str(shutil.get_terminal_size().columns)
        environment |= {"TTY_COMPATIBLE": "1", "COLUMNS": columns}
    by_srun = allocated_nodes() > 1
    launcher = _srun(ranks) if by_srun else [mpiexec(), "-n", str(ranks)]
    learner = [sys.executable, "-P", "-m", "rollcast.cli.main", "learner", *arguments]
    # Each launcher dies of some signals, so those are swapped for one that it passes to its ranks.
    swapped: dict[int, int] = dict.fromkeys(STOP_SIGNALS, signal.SIGUSR2)
    if not by_srun:
        swapped = dict.fromkeys((signal.SIGUSR2, signal.SIGHUP), signal.SIGTERM)
    # The launcher gets its own session. Otherwise it would get Ctrl-C from both the terminal and
    # this process, and a second Ctrl-C makes it kill the ranks.
    with (
        subprocess.Popen(
            [*launcher, *learner],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        ) as started,
        handle_stop_signals(lambda number, _: started.send_signal(swapped.get(number, number))),
    ):
        # Output is relayed, since a launcher kills its ranks if it writes to a closed terminal.
        while started.stdout and (output := os.read(started.stdout.fileno(), 1 << 16)):
            with suppress(OSError), open(1, "wb", closefd=False) as ours:
                ours.write(output)
        return started.wait()


def _srun(ranks: int) -> list[str]:
    nodes = min(ranks, allocated_nodes())
    sizes = [f"--nodes={nodes}", f"--ntasks={ranks}", "--distribution=cyclic"]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # srun does not inherit it
        sizes.append(f"--cpus-per-task={cpus}")
    return ["srun", *srun_options(), "--overlap", "--unbuffered", *sizes]


def mpiexec() -> str:
    """Return the path of `mpiexec`, preferring the one installed with Rollcast's MPI library."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if found := shutil.which("mpiexec", path=path):
        return found
    raise RollcastError("There is no mpiexec. Install one with `pip install mpich`.")
