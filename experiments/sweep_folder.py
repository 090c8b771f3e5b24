"""The folder that holds a sweep. Its `sweep.json` lists the jobs, so that it can be resumed."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from rollcast.experiments.config.overrides import Settings, as_stored
from rollcast.experiments.config.schema import Config
from rollcast.experiments.relocation import relocated, write_location
from rollcast.experiments.run_folder import SWEEP, RunFolder, dated_folder, unwritable_error
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import check_format, read_json, write_json
from rollcast.runtime.migration import FORMAT


class Job(NamedTuple):
    """One run of a sweep."""

    folder: str
    """The job's path within the sweep's folder."""
    label: str
    """The overrides that set this job apart from the others."""
    settings: Settings

    def as_stored(self) -> Self:
        """Return the job as `sweep.json` gives it back, so that a resumed job equals a new one."""
        return self._replace(settings=as_stored(self.settings))


@dataclass(frozen=True)
class Sweep:
    path: Path
    jobs: list[Job]
    working_folder: str
    """Where the sweep was started. Its jobs' relative paths start from there."""

    @classmethod
    def create(cls, jobs: list[Job], config: Config) -> Self:
        """Make the folder, where the `run_dir` or `outputs` of any job's `config` says."""
        try:
            path = Path(config.run_dir).expanduser() if config.run_dir else dated_folder(config)
            cls.check_unused(path)
            path.mkdir(parents=True, exist_ok=True)
            sweep = cls(path, [job.as_stored() for job in jobs], str(Path.cwd()))
            listed = [job._asdict() for job in sweep.jobs]
            write_json(
                path / SWEEP,
                {"format": FORMAT, "working_folder": sweep.working_folder, "jobs": listed},
            )
            write_location(path)
        except OSError as error:
            raise unwritable_error(error) from None
        return sweep

    @staticmethod
    def check_unused(path: Path) -> None:
        if (path / SWEEP).exists() or RunFolder(path).exists or any(path.glob("config-*")):
            raise RollcastError(f"{path} already holds runs. Give a new run_dir, or use --resume.")

    @classmethod
    def open(cls, path: Path) -> Self:
        document = read_json(path / SWEEP) or {}
        check_format(path / SWEEP, document, FORMAT)
        document = relocated(document, path)
        return cls(path, [Job(**job) for job in document["jobs"]], document["working_folder"])

    def run_of(self, job: Job) -> RunFolder:
        return RunFolder(self.path / job.folder)
