"""The `executor` section, and the calls that submit, requeue and wait for Slurm jobs."""

import itertools
import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

from pydantic import NonNegativeInt, PositiveInt, field_validator

from rollcast.runtime.config import OneOrMore, Section, Trait
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.machine import under_slurm

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", re.A)
_SHORTEST_MINUTES = 2
"""Slurm may send its warning a minute early, which would end a shorter job as it began."""
_LONGEST_WARNING_S = 180


def minutes_in(text: str) -> int:
    """Return the minutes in a time limit that is written in any of sbatch's forms."""
    if not (match := _TIME.fullmatch(text.strip())):
        raise ValueError("input should be minutes, HH:MM:SS or DAYS-HH:MM:SS")
    days, first, second, third = (int(part or 0) for part in match.groups())
    if match[1] or match[4]:  # with days or three fields, the first field is hours
        return math.ceil(days * 1440 + first * 60 + second + third / 60)
    return math.ceil(first + second / 60)


class ExecutorConfig(Section):
    """Where a run is started, and what it asks of Slurm."""

    type: Literal["local", "debug", "slurm", "noop"] = "local"
    nodes: Annotated[PositiveInt, Trait.AFFECTS_SIZES] = 1
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    time: str = "60"
    cpus: PositiveInt | None = None
    """CPUs for a rank with its actors and server. None is 2 on Slurm, or a share of those here."""
    gpus: NonNegativeInt = 0
    mem: str | None = None
    """Memory for each node. `gpus` is for each node too."""
    setup: OneOrMore[str] = []
    """Shell lines that run first."""
    extra: dict[str, str | bool] = {}
    """Any other options of sbatch."""
    block: bool = False

    @field_validator("time")
    @classmethod
    def _long_enough(cls, text: str) -> str:
        if minutes_in(text) < _SHORTEST_MINUTES:
            raise ValueError(f"input should be {_SHORTEST_MINUTES} minutes or more")
        return text


def ranks_per_node(executor: ExecutorConfig, ranks: int) -> int:
    """Return the ranks on each node. Raise if they do not divide, or if there is no sbatch."""
    if not shutil.which("sbatch"):
        raise RollcastError(
            "There is no sbatch here. Submit from a login node, or leave executor out."
        )
    if ranks % executor.nodes:
        raise RollcastError(
            f"{ranks} ranks cannot be divided among {executor.nodes} nodes. This works: "
            f"layout.ranks={math.ceil(ranks / executor.nodes) * executor.nodes}"
        )
    return ranks // executor.nodes


def srun_options() -> list[str]:
    """Return srun's options for MPI. MPICH's wheel uses PMI-2, but a site's MPI may need pmix."""
    return [f"--mpi={os.environ.get('SLURM_MPI_TYPE', 'pmi2')}", "--kill-on-bad-exit"]


def submit(executor: ExecutorConfig, per_node: int, logs: Path, task: Callable[[], None]) -> str:
    """Submit a job in which every rank calls `task`, and return the job's id."""
    import submitit

    minutes = minutes_in(executor.time)
    cpus = executor.cpus or 2
    wanted = {
        "partition": executor.partition,
        "account": executor.account,
        "qos": executor.qos,
        "mem": executor.mem,
        "gpus_per_node": executor.gpus,
    }
    slurm = submitit.SlurmExecutor(logs)
    slurm.update_parameters(
        job_name="rollcast",
        nodes=executor.nodes,
        ntasks_per_node=per_node,
        cpus_per_task=cpus,
        time=minutes,
        signal_delay_s=min(_LONGEST_WARNING_S, 15 * minutes),
        setup=executor.setup,
        stderr_to_stdout=True,
        srun_args=[*srun_options(), f"--cpus-per-task={cpus}"],
        additional_parameters={"requeue": True, **executor.extra},
        **{key: value for key, value in wanted.items() if value},
    )
    try:
        # A job that submits another must not pass on its own sizes.
        kept = {name: os.environ[name] for name in ["SLURM_CONF"] if name in os.environ}
        with submitit.helpers.clean_env() if under_slurm() else nullcontext():
            os.environ.update(kept)
            return str(slurm.submit(task).job_id)
    except submitit.core.utils.FailedJobError as error:
        raise RollcastError(
            f"Slurm refused the job. Change the executor's settings.\n{error}"
        ) from None


def requeue_this_job() -> None:
    if subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]]).returncode:
        raise RollcastError(
            "Slurm would not requeue the job. The run is saved: continue it with `rollcast train "
            "--resume RUN executor=slurm`."
        )


def is_queued(job: str) -> bool:
    """Return whether a job is pending or running.

    This asks `squeue`, which unlike Slurm's accounting is on every cluster and follows a requeue.
    """
    listed = subprocess.run(["squeue", "-h", "-j", job], capture_output=True, text=True)
    squeue_failed = listed.returncode != 0 and "Invalid job" not in listed.stderr
    return bool(listed.stdout.strip()) or squeue_failed  # a failure does not show that it has ended


def wait_for_job(job: str) -> None:
    for polls in itertools.count():
        if not is_queued(job):
            return
        time.sleep(min(1 + polls / 10, 30))
