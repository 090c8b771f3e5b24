"""A run's folder: creating and finding it, its lock, its configuration and its checkpoints."""

import fcntl
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import yaml

from rollcast.experiments.config.limits import load_yaml
from rollcast.experiments.config.overrides import escaped
from rollcast.experiments.config.schema import Config
from rollcast.experiments.relocation import relocated, write_location
from rollcast.learner.checkpoints import Checkpoint, list_checkpoints
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import check_format, write_atomically, write_json
from rollcast.runtime.migration import FORMAT, migrated_config
from rollcast.runtime.run_files import CONFIG, FAILURE, PROGRESS, SUMMARY, RunState, read_status

SWEEP = "sweep.json"
SLURM_JOB = "slurm-job.json"
_LOCK = ".lock"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, config: Config) -> Self:
        """Make a new run's folder, or open the one to resume. Refuse one that holds another run."""
        try:
            if config.run_dir is None:
                path = dated_folder(config) / "config-0" / "replica-0"
                path.mkdir(parents=True)
                return cls(path)
            path = Path(config.run_dir).expanduser()
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise unwritable_error(error) from None
        cls.check_usable(config)
        return cls(path)

    @classmethod
    def check_usable(cls, config: Config) -> None:
        """Raise if `run_dir` holds a run, other than the one to resume."""
        if config.run_dir is None:
            return
        folder = cls(Path(config.run_dir).expanduser())
        if config.resume and folder.exists:
            folder.read_config()  # raises if the config.yaml is another program's
            return
        for name in (CONFIG, "checkpoints", PROGRESS, SUMMARY):
            if (folder.path / name).exists():
                raise RollcastError(
                    f"{folder.path} already holds a run's {name}. Give a new run_dir, or continue "
                    "that run with resume=auto."
                )

    @classmethod
    def find(cls, text: str) -> list[Self]:
        """Return every run with a checkpoint folder that is at or below a path."""
        path = Path(text).expanduser()
        runs = [cls(found.parent) for found in sorted(path.glob("**/checkpoints"))]
        runs = [run for run in runs if run.exists]
        if not runs:
            raise RollcastError(
                f"There is no run with a checkpoint in {path}. Give the folder that "
                "`rollcast train` printed."
            )
        return runs

    @classmethod
    def find_one(cls, text: str) -> Self:
        """Return the run at a path, or the only one below it."""
        path = Path(text).expanduser()
        is_starting = (path / _LOCK).exists() and not (path / SWEEP).exists()
        if cls(path).exists or is_starting:
            return cls(path)
        match sorted(found.parent for found in path.glob(f"**/{CONFIG}")):
            case [only]:
                return cls(only)
            case [*others, last]:
                raise RollcastError(
                    f"{path} holds {len(others) + 1} runs. Give one, such as {last}"
                )
        raise RollcastError(
            f"There is no run in {path}. Give the folder that `rollcast train` printed."
        )

    @property
    def exists(self) -> bool:
        return (self.path / CONFIG).is_file()

    def last_checkpoint(self) -> Checkpoint:
        if not (paths := list_checkpoints(self.checkpoints)):
            raise RollcastError(
                f"{self.path} has no checkpoint yet. Wait for one, or stop the run."
            )
        return Checkpoint.open(paths[-1])

    def checkpoint(self, which: str | int | None = None) -> Checkpoint:
        """Open the checkpoint `best`, `last` or at a step count. The default is any `best`."""
        best = list_checkpoints(self.checkpoints, "best")[-1:]
        if which is None:
            which = "best" if best else "last"
        which = str(which).strip().lower()
        if which == "last":
            return self.last_checkpoint()
        paths = best + list_checkpoints(self.checkpoints)
        kept = {str(int(path.name.partition("-")[2])): path for path in paths}
        if best:
            kept["best"] = best[0]
        # A step count may be typed as 1,000, as 1_000, or with the zeros of its folder's name.
        name = which.replace(",", "").replace("_", "").lstrip("0") or "0"
        if name in kept:
            return Checkpoint.open(kept[name])
        fix = ", or train with training.validation.every_steps" if which == "best" else ""
        raise RollcastError(
            f"{self.path} has no checkpoint {which!r:.40}. Choose from "
            f"{', '.join([*kept, 'last'])}{fix}."
        )

    @property
    def state(self) -> RunState:
        return read_status(self.path).state

    def record_failure(self, cause: str | None) -> None:
        """Write why an unattended job failed to `failure.txt`, or remove that if given None."""
        with suppress(OSError):
            if cause is None:
                (self.path / FAILURE).unlink()
            else:
                (self.path / FAILURE).write_text(f"{cause}\n", errors="backslashreplace")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder, so that a second process cannot train in it."""
        try:
            lock = (self.path / _LOCK).open("a")
        except OSError as error:
            raise unwritable_error(error) from None
        with lock:
            with suppress(OSError):  # some cluster file systems have no locks
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise RollcastError(
                        f"The run in {self.path} is still running. Stop it before resuming it."
                    ) from None
            yield

    def discard_if_blank(self) -> None:
        """Remove the dated folder of a run that never began, unless a file in it has content."""
        if not any(file.stat().st_size for file in self.path.glob("**/*") if file.is_file()):
            shutil.rmtree(self.path)
            with suppress(OSError):
                for parent in self.path.parents[:4]:
                    parent.rmdir()

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def log_path(self, process: str) -> Path:
        """Return the path for a child process's output, and make its folder."""
        try:
            (self.path / "logs").mkdir(parents=True, exist_ok=True)  # another node may lack it
        except OSError as error:
            raise unwritable_error(error) from None
        return self.path.absolute() / "logs" / f"{process}.log"

    def write_config(self, config: Config) -> None:
        document = {"format": FORMAT, **escaped(config.model_dump(exclude={"resume"}))}
        text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
        write_atomically(self.path / CONFIG, text.encode())
        write_location(self.path)

    def read_config(self) -> dict[str, Any]:
        return relocated(migrated_config(self.stored_config()), self.path)

    def stored_config(self) -> dict[str, Any]:
        """Return `config.yaml` as it was written, with no migration."""
        path = self.path / CONFIG
        try:
            document = load_yaml(path, path.read_bytes())
        except OSError as error:
            raise RollcastError(
                f"Cannot read {path}: {error.strerror}. Check the file and who may read it."
            ) from None
        except (yaml.YAMLError, RecursionError) as error:
            raise RollcastError(f"{path} is not valid YAML. Put this right: {error}") from None
        check_format(path, document, FORMAT)
        return document

    def write_result(self, name: str, result: dict[str, Any]) -> None:
        """Write a JSON file in the folder, with the format's version."""
        write_json(self.path / name, {"format": FORMAT, **result})


def unwritable_error(error: OSError) -> RollcastError:
    """Return the error to raise when a run's folder cannot be made or written."""
    return RollcastError(
        f"Cannot make {error.filename}: {error.strerror}. Give another place with "
        "outputs=FOLDER or run_dir=FOLDER."
    )


def dated_folder(config: Config) -> Path:
    """Make and return a new `<outputs>/<experiment>/<date>/<time>` folder."""
    experiment = Path(config.outputs).expanduser() / config.experiment
    while True:
        day, clock = datetime.now().strftime("%Y-%m-%d %H-%M-%S").split()
        (experiment / day).mkdir(parents=True, exist_ok=True)
        try:
            (experiment / day / clock).mkdir()
        except FileExistsError:  # another run began in this second
            time.sleep(0.2)
            continue
        return experiment / day / clock
