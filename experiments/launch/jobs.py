"""Lists a sweep's jobs, and checks jobs without starting them."""

from typing import NamedTuple

from rollcast.envserver.local.resolve import resolve_recipe
from rollcast.experiments.config.conflicts import check_conflicts, check_divides
from rollcast.experiments.config.overrides import Settings, check_job_count
from rollcast.experiments.config.resolve import resolve, seed_and_replicas
from rollcast.experiments.config.schema import Config
from rollcast.experiments.run_folder import RunFolder
from rollcast.experiments.sweep_folder import Job
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.signals import STOP_SIGNALS


class PendingJob(NamedTuple):
    """A job that has been resolved and checked, and has yet to finish."""

    job: Job
    run: RunFolder
    settings: Settings
    config: Config


class Ending(NamedTuple):
    pending: PendingJob
    status: int
    """The job's exit status."""
    cause: str = ""
    """The message to show if the job has failed."""

    @property
    def has_failed(self) -> bool:
        return self.status not in (0, *(128 + number for number in STOP_SIGNALS))


def fail_job(job: Job, run: RunFolder, cause: str) -> None:
    run.record_failure(cause)
    print_status(job, f"failed: {cause}")


def list_jobs(points: list[tuple[str, Settings]]) -> list[Job]:
    """Return a job for each replica of each (label, settings). Replica n adds n to the seed."""
    jobs: list[Job] = []
    for number, (label, settings) in enumerate(points):
        seed, replicas = seed_and_replicas(settings)
        check_job_count(len(jobs) + replicas)
        for replica in range(replicas):
            own = settings | {"seed": seed + replica, "num_replicas": 1}
            jobs.append(Job(f"config-{number}/replica-{replica}", label, own))
    _refuse_duplicates(jobs)
    return jobs


def resolve_and_check(settings: Settings) -> Config:
    """Resolve a job, and raise for any mistake that shows without an environment or a server."""
    config = resolve(settings)
    check_conflicts(config, settings)
    nodes = config.executor.nodes if config.executor.type == "slurm" else 1
    check_divides(config, config.layout.ranks or nodes)
    if not (config.environment.servers or config.environment.python):
        resolve_recipe(config.environment.recipe)
    return config


def dry_run(jobs: list[Job]) -> int:
    """Say whether each job could start, as `executor=noop` does. Return the exit status."""
    status = 0
    for job in jobs:
        try:
            RunFolder.check_usable(resolve_and_check(job.settings))
            print_status(job, "can start")
        except RollcastError as error:
            status = 1
            print_status(job, f"error: {error}")
    return status


def print_status(job: Job, text: str) -> None:
    print("  ".join(filter(None, [job.folder, job.label, text])), flush=True)


def _refuse_duplicates(jobs: list[Job]) -> None:
    seen: dict[str, Job] = {}
    for job in jobs:
        first = seen.setdefault(repr(sorted(job.settings.items())), job)
        if first is not job:
            raise RollcastError(
                f"{first.folder} and {job.folder} would be the same run, with seed "
                f"{job.settings['seed']}. Sweep each value once, and seeds num_replicas apart."
            )
