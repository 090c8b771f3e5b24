"""The `executor` section, and the calls that submit, requeue and wait for Slurm jobs."""

import itertools
import math
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, NonNegativeInt, PositiveInt, field_validator

from rollcast.runtime.config import OneOrMore, Section, Trait
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.machine import under_slurm

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", re.A)
_SHORTEST_MINUTES = 2
"""The shortest time limit. Slurm may warn a minute early, which would end a shorter job at once."""
_LONGEST_WARNING_S = 180
_OPTION_NAME = re.compile(r"[A-Za-z][\w-]*", re.A)
_OFF_AND_ON = {
    "requeue": ("--no-requeue", "--requeue"),
    "kill-on-invalid-dep": ("--kill-on-invalid-dep=no", "--kill-on-invalid-dep=yes"),
    "wait-all-nodes": ("--wait-all-nodes=0", "--wait-all-nodes=1"),
}
"""The false and true forms of the sbatch options that are not simply left out if false."""
_JOB_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "PMI_")
"""Variables that describe the job that this process is in, apart from `_SITE_VARIABLES`."""
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_UMASK")


def minutes_in(text: str) -> int:
    """Return the minutes in a time limit that is written in any of sbatch's forms."""
    if not (match := _TIME.fullmatch(text.strip())):
        raise ValueError("input should be minutes, HH:MM:SS or DAYS-HH:MM:SS")
    days, first, second, third = (int(part or 0) for part in match.groups())
    if match[1] or match[4]:  # with days or three fields, the first field is hours
        return math.ceil(days * 1440 + first * 60 + second + third / 60)
    return math.ceil(first + second / 60)


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("input should be one line of printable text")
    return text


_Line = Annotated[str, AfterValidator(_printable)]


class ExecutorConfig(Section):
    """Where a run is started, and what it asks of Slurm."""

    type: Literal["local", "debug", "slurm", "noop"] = "local"
    nodes: Annotated[PositiveInt, Trait.AFFECTS_SIZES] = 1
    partition: _Line | None = None
    account: _Line | None = None
    qos: _Line | None = None
    time: str = "60"
    cpus: PositiveInt | None = None
    """CPUs for a rank with its actors and server. None is 2 on Slurm, or a share of those here."""
    gpus: NonNegativeInt = 0
    mem: _Line | None = None
    """Memory for each node. `gpus` is for each node too."""
    setup: OneOrMore[str] = []
    """Shell lines that a Slurm job runs before it trains."""
    extra: dict[str, str | bool] = {}
    """Any other options of sbatch."""
    block: bool = False

    @field_validator("time")
    @classmethod
    def _long_enough(cls, text: str) -> str:
        if minutes_in(text) < _SHORTEST_MINUTES:
            raise ValueError(f"input should be {_SHORTEST_MINUTES} minutes or more")
        return text

    @field_validator("extra")
    @classmethod
    def _are_options(cls, extra: dict[str, str | bool]) -> dict[str, str | bool]:
        for name, value in extra.items():
            if not _OPTION_NAME.fullmatch(name):
                raise ValueError(f"{name!r} should be an option's name, such as mail-type")
            if "\0" in str(value):
                raise ValueError(f"the value of {name} should have no NUL character")
        return extra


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


def submit(executor: ExecutorConfig, per_node: int, logs: Path, command: Sequence[str]) -> str:
    """Submit a job in which every rank runs `command`, and return the job's id.

    Options go on sbatch's command line, where nothing parses their values and where they come
    before a site's `SBATCH_*` defaults. `#SBATCH` lines would do neither.
    """
    options = _sbatch_options(executor, per_node, logs / "job.out")
    cpus = _flags({"cpus-per-task": options["cpus-per-task"]})  # srun does not inherit it
    srun = ["srun", *srun_options(), *cpus]
    defaults = ["#SBATCH --job-name=rollcast", "#SBATCH --requeue"]
    lines = ["#!/bin/bash", *defaults, *executor.setup, shlex.join([*srun, *command]), ""]
    script = logs / "job.sh"
    try:
        logs.mkdir(exist_ok=True)
        script.write_bytes(os.fsencode("\n".join(lines)))
    except OSError as error:
        raise RollcastError(f"Cannot write {script}: {error.strerror}. Check run_dir.") from None
    done = subprocess.run(
        ["sbatch", *_flags(options), script],
        env=_sbatch_environment(options),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if job := re.search(r"(?m)(?:batch job |^)(\d+)\b", done.stdout):
        return job[1]
    raise RollcastError(
        f"Slurm refused the job. Change the executor's settings.\n{done.stderr.strip()}"
    )


def _sbatch_options(executor: ExecutorConfig, per_node: int, log: Path) -> dict[str, str | bool]:
    minutes = minutes_in(executor.time)
    wanted = {
        "nodes": executor.nodes,
        "ntasks-per-node": per_node,
        "cpus-per-task": executor.cpus or 2,
        "gpus-per-node": executor.gpus,
        "mem": executor.mem,
        "partition": executor.partition,
        "account": executor.account,
        "qos": executor.qos,
        "time": minutes,
        "signal": f"USR2@{min(_LONGEST_WARNING_S, 15 * minutes)}",
        # Slurm reads this as a pattern, in which a backslash makes the next character plain.
        "output": re.sub(r"[\\%]", r"\\\g<0>", str(log)),
        "open-mode": "append",
    }
    extra = {name.replace("_", "-"): value for name, value in executor.extra.items()}
    return {name: str(value) for name, value in wanted.items() if value} | extra


def _flags(options: dict[str, str | bool]) -> list[str]:
    flags = []
    for name, value in options.items():
        if isinstance(value, str):
            flags.append(f"--{name}={value}")
        elif name in _OFF_AND_ON:
            flags.append(_OFF_AND_ON[name][value])
        elif value:
            flags.append(f"--{name}")
    return flags


def _sbatch_environment(options: dict[str, str | bool]) -> dict[str, str]:
    """Return the environment, less the defaults of false options and an enclosing job's sizes."""
    turned_off = [name for name, value in options.items() if value is False]
    dropped = {f"SBATCH_{name.upper().replace('-', '_')}" for name in turned_off}
    if under_slurm():
        dropped |= {name for name in os.environ if name.startswith(_JOB_PREFIXES)}
        dropped -= set(_SITE_VARIABLES)
    return {name: value for name, value in os.environ.items() if name not in dropped}


def requeue_this_job() -> None:
    """Requeue the job that this process is in, unless it was submitted not to be."""
    job = os.environ["SLURM_JOB_ID"]
    saved = "The run is saved: continue it with `rollcast train --resume RUN executor=slurm`."
    asked = subprocess.run(["squeue", "-h", "-j", job, "-O", "Requeue"], capture_output=True)
    if asked.stdout.strip() == b"0":
        print(f"This job may not be requeued. {saved}", flush=True)
    elif subprocess.run(["scontrol", "requeue", job]).returncode:
        raise RollcastError(f"Slurm would not requeue the job. {saved}")


def is_queued(job: str) -> bool:
    """Return whether a job is pending or running.

    This asks `squeue`, which unlike Slurm's accounting is on every cluster and follows a requeue.
    """
    listed = subprocess.run(["squeue", "-h", "-j", job], capture_output=True, text=True)
    squeue_failed = listed.returncode != 0 and "Invalid job" not in listed.stderr
    return bool(listed.stdout.strip()) or squeue_failed  # a failure does not show that it has ended


def cancel(job: str) -> None:
    subprocess.run(["scancel", job], capture_output=True)


def wait_for_job(job: str) -> None:
    for polls in itertools.count():
        if not is_queued(job):
            return
        time.sleep(min(1 + polls / 10, 30))
