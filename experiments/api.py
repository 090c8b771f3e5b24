"""Training, testing and exporting from a script or a notebook."""

import logging
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from rollcast.deploy.mpi import allocated_nodes
from rollcast.experiments.callbacks.runner import CallbackRunner, callback_name
from rollcast.experiments.config.files import expand_files
from rollcast.experiments.config.overrides import Settings, escaped
from rollcast.experiments.config.python_values import read_arguments, settings_for_test
from rollcast.experiments.config.schema import Config
from rollcast.experiments.evaluation import evaluator
from rollcast.experiments.evaluation.matches import check_opponent, play_against
from rollcast.experiments.launch.jobs import resolve_and_check
from rollcast.experiments.launch.registrations import copy_registry
from rollcast.experiments.launch.single_run import start
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.collective import CollectiveError
from rollcast.runtime.config import updated
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import read_json
from rollcast.runtime.imports import SCRIPT, UnpicklableError, pickle_object, registered_object
from rollcast.runtime.machine import allow_many_files
from rollcast.runtime.ownership import library_call
from rollcast.runtime.run_files import SUMMARY

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A training run's folder, as `train` returns it. It can stand wherever a run's path can."""

    path: Path

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of `summary.json`, which is empty until the run has ended."""
        return read_json(self.path / SUMMARY) or {}

    def __fspath__(self) -> str:
        return str(self.path)


@library_call()
def train(*overrides: str | Mapping[str, Any], **keys: Any) -> Run:
    """Train one run, and return its folder. Overrides are `key=value` texts, mappings or keywords.

    `environment`, `agent` and `network` may be classes or functions, and `callbacks` a list of
    `Callback` objects. An exception from a callback is raised again here.
    """
    settings = read_arguments(overrides, keys)
    if (callbacks := settings.get("callbacks")) is not None:
        settings["callbacks"] = list(map(callback_name, callbacks))
    settings = expand_files(settings)
    config = resolve_and_check(settings)
    if config.num_replicas > 1 or config.executor.type == "noop":
        raise RollcastError(
            "train() makes one run. Call it for each seed, or use `rollcast train`."
        )
    if _is_on_other_machines(config) and _may_stay_here(config):
        settings["layout.ranks"] = 1
        config = resolve_and_check(settings)
    runner = None
    if _is_on_other_machines(config):
        _refuse_objects(config)
    else:
        if not _pickle_objects(config, settings):
            settings["executor"] = "debug"
            config = resolve_and_check(settings)
        if config.callbacks:
            runner = CallbackRunner(callbacks or config.callbacks)
    allow_many_files()  # an earlier call may have opened the first socket, and undone this since
    folder = RunFolder.create(config)
    run_dir = str(folder.path)
    settings["run_dir"] = escaped(run_dir)
    try:
        status = start(updated(config, run_dir=run_dir), settings, runner)
    except CollectiveError:
        if not (runner and runner.error):
            raise
    finally:
        if config.run_dir is None:
            folder.discard_if_blank()
    if runner and runner.error:
        raise runner.error
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if status > 128:
        raise SystemExit(status)
    if status:
        raise RollcastError(f"The run failed. See {folder.path / 'train.log'}.")
    return Run(folder.path.absolute())


@library_call()
def evaluate(
    run: str | PathLike[str],
    *overrides: str | Mapping[str, Any],
    checkpoint: str | int | None = None,
    against: str | PathLike[str] | None = None,
    against_checkpoint: str | int | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Test a run as `rollcast test` does, and return what it writes to `test-results.json`.

    With an opponent to play `against`, return each of a game's `sides` with its results.
    """
    folder = RunFolder.find_one(fspath(run))
    check_opponent(fspath(against or ""), against_checkpoint)
    if against is not None:
        settings = settings_for_test(overrides, keys)
        return play_against(folder, settings, checkpoint, fspath(against), against_checkpoint)
    return evaluator.evaluate(folder, settings_for_test(overrides, keys), checkpoint, again=True)[0]


@library_call()
def export(
    run: str | PathLike[str],
    file: str | PathLike[str],
    *overrides: str | Mapping[str, Any],
    checkpoint: str | int | None = None,
    team: str | None = None,
    **keys: Any,
) -> None:
    """Write a run's policy as ONNX or as C, as `rollcast export` does."""
    from rollcast.experiments.evaluation import exporting  # it loads torch

    folder = RunFolder.find_one(fspath(run))
    which = None if checkpoint is None else str(checkpoint)
    settings = settings_for_test(overrides, keys)
    exporting.export(folder, settings, which, Path(file).expanduser(), team)


def _is_on_other_machines(config: Config) -> bool:
    if config.executor.type == "local":
        return allocated_nodes() > 1 and config.layout.ranks != 1
    return config.executor.type == "slurm"


def _may_stay_here(config: Config) -> bool:
    """Return whether a run stays on this node of an allocation, as its environment is an object."""
    is_open = config.executor.type == "local" and config.layout.ranks is None
    return is_open and registered_object(config.environment.id or "") is not None


def _refuse_objects(config: Config) -> None:
    """Raise if the run uses an object of this process, since code never goes over a network."""
    for name in (*config.code_names, *config.callbacks):
        if name.startswith((SCRIPT, "<")):
            raise RollcastError(
                f"{name.removeprefix(SCRIPT)} is an object of this process, and cannot go to "
                "Slurm's nodes. Put it in a file that they can read, and give it as file.py:NAME."
            )


def _pickle_objects(config: Config, settings: Settings) -> bool:
    """Pickle the run's objects for its children. Return False if it must run in one process."""
    environment = config.environment
    if environment.python and str(environment.id).startswith(SCRIPT):
        raise RollcastError(
            "An environment given as an object cannot go to another Python. Put it in a file, or "
            "leave environment.python out."
        )
    if config.executor.type == "debug" and not environment.isolate:
        return True
    wants_processes = settings.keys() & {"executor", "executor.type", "environment.isolate"}
    for name in config.code_names:
        try:
            is_environment = name == environment.id and registered_object(name)
            pickle_object(name, copy_registry() if is_environment else None)
        except UnpicklableError as error:
            if name != environment.id or wants_processes or (config.layout.ranks or 1) > 1:
                raise
            log.warning("Using executor=debug. %s", error)
            return False
    return True
