"""A sweep: a folder of jobs, each one run. `sweep.json` lists them, so that it can be resumed."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from rollcast.deploy.layout import partition_envs
from rollcast.envserver.local.resolve import resolve
from rollcast.experiments.config.files import expand
from rollcast.experiments.config.overrides import Settings, as_stored, check_job_count
from rollcast.experiments.config.resolve import configure
from rollcast.experiments.config.schema import Config
from rollcast.experiments.run_folder import FORMAT, SWEEP, RunFolder, dated_folder, unwritable
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import check_format, read_json, write_json

MAY_CHANGE = (
    "executor.",
    "checkpoint.",
    "layout.actors.",
    "layout.workers.",
    "layout.threads.",
    "environment.servers.",
    "environment.max_restarts.",
    "environment.step_timeout_s.",
    "environment.connect_timeout_s.",
    "trace.",
)
"""How a job is run, rather than what it learns. Replicas may differ in these."""


class Job(NamedTuple):
    folder: str
    """Within the sweep's."""
    label: str
    """The overrides that set it apart."""
    settings: Settings


def check(settings: Settings) -> Config:
    """Find what can be found wrong without making an environment or reaching a server."""
    config = configure(settings)
    if not (environment := config.environment).servers:
        nodes = config.executor.nodes if config.executor.type == "slurm" else 1
        partition_envs(environment, config.agent, config.layout.ranks or nodes)
        if not environment.python:
            resolve(environment.recipe)
    return config


def list_jobs(points: list[tuple[str, Settings]]) -> list[Job]:
    """Replica n of each point has that point's seed plus n."""
    jobs: list[Job] = []
    for number, (label, typed) in enumerate(points):
        settings = expand(typed)
        seed = settings.get("seed", 0)
        replicas = settings.get("num_replicas", 1)
        if (
            not all(type(n) in (int, float) and n >= 0 and n % 1 == 0 for n in (seed, replicas))
            or not replicas
        ):
            raise RollcastError("In a sweep, give seed and num_replicas as whole numbers.")
        check_job_count(len(jobs) + int(replicas))
        for replica in range(int(replicas)):
            own = settings | {"seed": int(seed) + replica, "num_replicas": 1}
            jobs.append(Job(f"config-{number}/replica-{replica}", label, own))
    _refuse_twins(jobs)
    return jobs


def _refuse_twins(jobs: list[Job]) -> None:
    seen: dict[str, Job] = {}
    for job in jobs:
        if (twin := seen.setdefault(repr(sorted(job.settings.items())), job)) is not job:
            raise RollcastError(
                f"{twin.folder} and {job.folder} would be the same run, with seed "
                f"{job.settings['seed']}. Sweep each value once, and seeds num_replicas apart."
            )


@dataclass(frozen=True)
class Sweep:
    path: Path
    jobs: list[Job]
    working_folder: str
    """Where it was started, which is what its jobs' relative paths mean."""

    @classmethod
    def create(cls, jobs: list[Job], config: Config) -> Self:
        """`config` is any job's. Its `run_dir` is the sweep's own folder."""
        try:
            path = Path(config.run_dir).expanduser() if config.run_dir else dated_folder(config)
            if (path / SWEEP).exists() or RunFolder(path).exists or any(path.glob("config-*")):
                raise RollcastError(
                    f"{path} already holds runs. Give a new run_dir, or use --resume."
                )
            path.mkdir(parents=True, exist_ok=True)
            sweep = cls(path, json_ready(jobs), str(Path.cwd()))
            listed = [job._asdict() for job in sweep.jobs]
            write_json(
                path / SWEEP,
                {"format": FORMAT, "working_folder": sweep.working_folder, "jobs": listed},
            )
        except OSError as error:
            raise unwritable(error) from None
        return sweep

    @classmethod
    def open(cls, path: Path) -> Self:
        document = read_json(path / SWEEP) or {}
        check_format(path / SWEEP, document, FORMAT)
        return cls(path, [Job(**job) for job in document["jobs"]], document["working_folder"])

    def run_of(self, job: Job) -> RunFolder:
        return RunFolder(self.path / job.folder)


def json_ready(jobs: list[Job]) -> list[Job]:
    """As they will be read back, so that a resumed job is the same as a new one."""
    return [job._replace(settings=as_stored(job.settings)) for job in jobs]


def may_change(key: str) -> bool:
    return f"{key}.".startswith(MAY_CHANGE)
