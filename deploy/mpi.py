"""Joins the ranks that a launcher started, or starts some: here, or over a Slurm allocation."""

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
from rollcast.runtime.signals import STOP_SIGNALS, handling

_OUR_LAUNCH = "ROLLCAST_LAUNCHED"


def launched_ranks() -> int | None:
    """Return how many ranks a launcher says that it started, if one started this process."""
    for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if name in os.environ:
            return int(os.environ[name])
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    return tasks if tasks > 1 else None  # a step of one may be just a shell


def allocated_nodes() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 1))


def join_world() -> MpiWorld | None:
    """Return the ranks that this process is one of, or None if it was started alone."""
    if (launched := launched_ranks() or 1) == 1:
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
    if os.environ.pop(_OUR_LAUNCH, None) and world.rank == 0:  # it gets the launcher's input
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
    # Each launcher dies of some signals, and passes on the others.
    instead: dict[int, int] = dict.fromkeys(STOP_SIGNALS, signal.SIGUSR2)
    if not by_srun:
        instead = dict.fromkeys((signal.SIGUSR2, signal.SIGHUP), signal.SIGTERM)
    # A session of its own, or the terminal's Ctrl-C and ours would make the two that mean "kill".
    with (
        subprocess.Popen(
            [*launcher, *learner],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        ) as started,
        handling(lambda n, _: started.send_signal(instead.get(n, n))),
    ):
        # Passed on, since a launcher that cannot write to a closed terminal kills its ranks.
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
    """Prefer the launcher that was installed with this package's MPI library."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if found := shutil.which("mpiexec", path=path):
        return found
    raise RollcastError("There is no mpiexec. Install one with `pip install mpich`.")
