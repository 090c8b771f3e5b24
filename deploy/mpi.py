"""Joins the MPI ranks that a launcher started, or launches ranks here or on a Slurm allocation."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import IO

from rollcast.deploy import shared_memory
from rollcast.deploy.launched import launched_ranks
from rollcast.deploy.one_machine import block_launchers_port, is_one_machine, without_network
from rollcast.deploy.rank_watcher import RankWatcher
from rollcast.deploy.slurm import srun_options
from rollcast.learner.collective import MpiWorld
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import when_parent_goes
from rollcast.runtime.machine import under_slurm
from rollcast.runtime.signals import STOP_SIGNALS, handle_stop_signals

_MPIRUN = f"{sysconfig.get_path('scripts')}/mpirun"
"""The `mpirun` that is installed with Rollcast's MPI library."""
_OUR_LAUNCH = "ROLLCAST_LAUNCHED"
"""The variable that marks the ranks that `launch` started."""
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_TASK_SIZES = (
    "SLURM_NTASKS_PER_NODE",
    "SLURM_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK",
)
"""The variables that divide an allocation into tasks, which srun would apply to any ranks."""


def allocated_nodes() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 1))


def join_world(stack: ExitStack) -> MpiWorld | None:
    """Return the ranks that this process is one of, or None if it was started alone.

    If this process ends before `stack` is closed, that is reported as its death.
    """
    launched = launched_ranks() or 1
    if launched == 1:
        return None
    is_local = is_one_machine(launched)
    if is_local:
        block_launchers_port()
    if "OMPI_COMM_WORLD_SIZE" not in os.environ:
        _fit_shared_memory(launched, is_local)
    watcher = RankWatcher(next(filter(None, map(os.environ.get, _RANK_VARIABLES)), "?"))
    stack.callback(watcher.close)
    with without_network() if is_local else nullcontext():
        world = _start_mpi()
    stack.callback(world.close)
    # Every rank has mapped the files by now, and the memory lasts until the last one exits.
    shared_memory.remove(shared_memory.mapped_files(os.getpid()))
    watcher.joined()
    if world.size != launched:
        raise RollcastError(
            f"The launcher started {launched} ranks, but MPI sees {world.size}, so each would "
            f"train alone. Use the mpirun of the library in use (Rollcast's own is {_MPIRUN}), "
            "or `srun --mpi=pmi2`."
        )
    # Rank 0 gets the launcher's standard input, which closes if the process in `launch` dies.
    if os.environ.pop(_OUR_LAUNCH, None) and world.rank == 0:
        when_parent_goes(lambda _: os.kill(os.getpid(), signal.SIGTERM))
    return world


def _fit_shared_memory(launched: int, is_local: bool) -> None:
    on_this_machine = int(os.environ.get("MPI_LOCALNRANKS", launched))
    os.environ.update(shared_memory.settings_to_fit(on_this_machine, is_local, count_used=False))
    try:
        shared_memory.check_room()
    except RollcastError as error:
        if "MPI_LOCALNRANKS" not in os.environ:
            raise
        # Before MPI has started, MPICH's mpirun ends the other ranks only if this one is killed.
        sys.stderr.write(f"error: {error}\n")
        signal.raise_signal(signal.SIGKILL)


def _start_mpi() -> MpiWorld:
    if library := os.environ.get("MPI4PY_LIBMPI"):
        os.environ.pop("MPI4PY_MPIABI", None)  # given an ABI, mpi4py never opens the library
    elif "OMPI_COMM_WORLD_SIZE" in os.environ:
        os.environ.setdefault("MPI4PY_MPIABI", "openmpi")
    elif int(os.environ.get("SLURM_STEP_NUM_NODES", 1)) > 1 and "MPI_LOCALNRANKS" not in os.environ:
        # With UCX, MPICH 5 sends 4 kB for each node's address, in lines that can be too long for
        # Slurm's pmi2. The ranks then hang as they start.
        os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ofi")
    try:
        return MpiWorld()
    except (ImportError, RuntimeError) as error:
        lines = str(error).splitlines()  # a summary, and then a line for each file that was tried
        cause = f"MPI4PY_LIBMPI is {library} ({lines[-1]})" if library else lines[0]
        raise RollcastError(
            f"Cannot load the launcher's MPI library: {cause}. Load its module, name it in "
            f"MPI4PY_LIBMPI, or use {_MPIRUN}."
        ) from None


def launch(
    ranks: int,
    arguments: Sequence[str],
    descriptors: Sequence[int] = (),
    variables: dict[str, str] | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> int:
    """Run `learner` on `ranks` ranks, and return their exit status.

    The ranks inherit `descriptors`, which keeps them on this machine, and `variables`.
    """
    environment = launcher_environment() | {_OUR_LAUNCH: "1"} | (variables or {})
    is_local = allocated_nodes() == 1 or bool(descriptors)
    environment |= shared_memory.settings_to_fit(ranks, is_local, count_used=True)
    if sys.stdout.isatty():  # the ranks' own output is a pipe
        columns = str(shutil.get_terminal_size().columns)
        environment |= {"TTY_COMPATIBLE": "1", "COLUMNS": columns}
    # Slurm warns only the processes of a step. A container may have no srun.
    has_srun = allocated_nodes() > 1 or (under_slurm() and shutil.which("srun"))
    by_srun = has_srun and not descriptors
    launcher = _srun(ranks) if by_srun else mpiexec_command(ranks)
    learner = [sys.executable, "-P", "-m", "rollcast.cli.main", "learner", *arguments]
    # srun dies of some signals, so those are swapped for one that it passes to its ranks.
    swapped: dict[int, int] = dict.fromkeys(STOP_SIGNALS if by_srun else (), signal.SIGUSR2)
    # The launcher gets its own session. Otherwise it would get Ctrl-C from both the terminal and
    # this process, and a second Ctrl-C makes it kill the ranks.
    with (
        subprocess.Popen(
            [*launcher, *learner],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            pass_fds=descriptors,
            start_new_session=True,
        ) as started,
        handle_stop_signals(lambda number, _: started.send_signal(swapped.get(number, number))),
    ):
        relay = threading.Thread(target=_relay, args=[started.stdout])
        relay.start()
        try:
            meanwhile()
        except BaseException:
            started.terminate()
            raise
        finally:
            relay.join()
        return started.wait()


def _relay(output: IO[bytes]) -> None:
    """Copy the ranks' output, since writing to a closed terminal would end them or srun."""
    while text := os.read(output.fileno(), 1 << 16):
        with suppress(OSError), open(1, "wb", closefd=False) as ours:
            ours.write(text)


def launcher_environment() -> dict[str, str]:
    """Return the environment for a new launcher, without what an earlier one told this process."""
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _TASK_SIZES
        and (not name.startswith(("PMI_", "PMIX_")) or name.startswith("PMIX_MCA_"))
    }


def _srun(ranks: int) -> list[str]:
    nodes = min(ranks, allocated_nodes())
    sizes = [f"--nodes={nodes}", f"--ntasks={ranks}", "--distribution=cyclic"]
    # Each rank may use all that the job has on its node, and the ranks there divide the cores.
    sharing = ["--overlap", "--overcommit", "--cpu-bind=none"]
    # This gives each rank a terminal, so a log file would fill with progress bars.
    unbuffered = ["--unbuffered"] if sys.stdout.isatty() else []
    return ["srun", *srun_options(), *unbuffered, *sharing, *sizes]


def mpiexec_command(ranks: int) -> list[str]:
    """Return the words that start ranks on this machine."""
    return [sys.executable, "-P", "-m", "rollcast.deploy.mpiexec", str(ranks)]
