"""Training from a script or a notebook."""

import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.experiments.config.files import expand_files
from rollcast.experiments.config.overrides import Settings, flatten, parse
from rollcast.experiments.launch.jobs import resolve_and_check
from rollcast.experiments.launch.single_run import start
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.config import updated
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import read_json
from rollcast.runtime.imports import register_object
from rollcast.runtime.machine import allow_many_files
from rollcast.runtime.ownership import library_call
from rollcast.runtime.run_files import SUMMARY


@dataclass(frozen=True)
class Run:
    """A run that `train` made. It can be passed wherever a path to a run can."""

    path: Path

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of `summary.json`, which is empty until the run has ended."""
        return read_json(self.path / SUMMARY) or {}

    def __fspath__(self) -> str:
        return str(self.path)


@library_call()
def train(*overrides: str | Mapping[str, Any], **keys: Any) -> Run:
    """Train one run, and return it. Overrides are `key=value` texts, mappings or keywords.

    `environment` may be a class or a function. It is then stepped in this process.
    """
    settings: Settings = {}
    for given in (*overrides, keys):
        settings |= parse([given]) if isinstance(given, str) else flatten(given)
    settings = {key: _plain(value) for key, value in settings.items()}
    for key in ("environment", "environment.id"):
        if callable(settings.get(key)):
            settings = _with_environment_object(settings.pop(key), settings)
    settings = expand_files(settings)
    config = resolve_and_check(settings)
    if config.num_replicas > 1 or config.executor.type == "noop":
        raise RollcastError(
            "train() makes one run. Call it for each seed, or use `rollcast train`."
        )
    allow_many_files()  # an earlier call may have opened the first socket, and undone this since
    folder = RunFolder.create(config)
    run_dir = str(folder.path)
    try:
        status = start(updated(config, run_dir=run_dir), settings | {"run_dir": run_dir})
    finally:
        if config.run_dir is None:
            folder.discard_if_blank()
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if status > 128:
        raise SystemExit(status)
    if status:
        raise RollcastError(f"The run failed. See {folder.path / 'train.log'}.")
    return Run(folder.path.absolute())


def _plain(value: Any) -> Any:
    """Turn NumPy values, tuples and paths into what YAML can hold."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    return fspath(value) if isinstance(value, PathLike) else value


def _with_environment_object(factory: Callable[..., Any], settings: Settings) -> Settings:
    if settings.get("layout.ranks", 1) != 1 or settings.keys() & {
        "executor",
        "executor.type",
        "environment.isolate",
    }:
        raise RollcastError(
            "An environment given as an object stays in this process. For ranks, an executor or "
            "isolation, put it in a file and give environment.id=file.py:Name."
        )
    return settings | {"environment.id": register_object(factory), "executor": "debug"}
