"""Finds runs, groups those that differ only in their seed, and reads their curves."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from statistics import multimode

import numpy as np

from rollcast.experiments.config.overrides import Settings, flatten
from rollcast.experiments.config.schema import has_trait
from rollcast.experiments.reports.curves import Curve, Curves
from rollcast.experiments.run_folder import SWEEP, RunFolder
from rollcast.experiments.sweep_folder import Sweep
from rollcast.runtime.config import Trait
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.progress import RATING, RETURN, SECONDS, STEPS, ProgressReader, team_columns
from rollcast.runtime.run_files import CONFIG, LOG, PROGRESS, RunState

log = logging.getLogger(__name__)
AXES = {"steps": STEPS, "seconds": SECONDS}


@dataclass
class Study:
    """The runs of one configuration. They differ only in their seed."""

    settings: Settings
    label: str = ""
    runs: list[RunFolder] = field(default_factory=list)
    lowest: dict[str, float] = field(default_factory=dict)
    """Each column's lowest value, in all the runs on this environment that are compared."""

    def curve_of(self, run: RunFolder, axis: str, column: str = RETURN) -> Curve | None:
        """Return a run's curve. A run that failed before it logged any is at the lowest value."""
        progress = self.progress[run]
        if (known := np.isfinite(progress.get(column, []))).any():
            return Curve(progress[AXES[axis]][known], progress[column][known])
        if self.states[run] == "failed" and column in self.lowest:
            return Curve(np.zeros(1), np.array([self.lowest[column]]))
        return None

    def curves(self, axis: str, column: str = RETURN) -> Curves:
        found = Curves([], [])
        for run, state in self.states.items():
            if curve := self.curve_of(run, axis, column):
                (found.failed if state == "failed" else found.healthy).append(curve)
        return found

    @property
    def agent(self) -> str:
        return str(self.settings.get("agent.name"))

    @property
    def env_id(self) -> str:
        settings = self.settings
        return str(settings.get("environment.id") or settings.get("agent.dataset") or "servers")

    @property
    def teams(self) -> dict[str, str]:
        """The column of each team's return, if the runs have several teams."""
        teams = team_columns(column for run in self.progress.values() for column in run)
        return teams if len(teams) > 1 else {}

    @property
    def is_rated(self) -> bool:
        return any(np.isfinite(run.get(RATING, [])).any() for run in self.progress.values())

    @cached_property
    def states(self) -> dict[RunFolder, RunState]:
        return {run: run.state for run in self.runs}

    @cached_property
    def progress(self) -> dict[RunFolder, dict[str, np.ndarray]]:
        return {run: _read_progress(run) for run in self.runs}


def find_studies(folders: Sequence[str]) -> list[Study]:
    """Find every run below the folders, group the runs by configuration, and label the groups."""
    sweep_labels: dict[Path, str] = {}
    for folder in folders:
        sweep_labels |= _find_runs(Path(folder).expanduser())
    runs = [RunFolder(path) for path in sorted(sweep_labels, key=_natural_order)]
    # Runs that have begun go first, since only they have all their settings resolved.
    runs.sort(key=lambda run: not _has_begun(run))
    by_settings: dict[str, Study] = {}
    by_parent: dict[Path, Study] = {}
    for run, settings in _read_settings(runs).items():
        study = by_parent.get(run.path.parent)
        if study is None or not _is_replica_of(study, run, settings):
            key = repr(sorted(settings.items())) if settings else str(run.path.parent)
            study = by_settings.setdefault(key, Study(settings))
        study.label = study.label or sweep_labels[run.path]
        study.runs.append(run)
        by_parent.setdefault(run.path.parent, study)
    studies = sorted(by_settings.values(), key=lambda study: _natural_order(study.runs[0].path))
    label_studies(studies)
    _share_lowest(studies)
    return studies


def _find_runs(folder: Path) -> dict[Path, str]:
    """Return each run below the folder, with the label that its sweep gave it, or ""."""
    found = {file.parent: "" for file in folder.glob(f"**/{CONFIG}") if _is_run(file.parent)}
    for file in folder.glob(f"**/{SWEEP}"):
        sweep = Sweep.open(file.parent)
        found |= {sweep.run_of(job).path: job.label for job in sweep.jobs}
    if not found:
        raise RollcastError(f"There is no run in {folder}. Give a folder that has some below it.")
    return {path.resolve(): label for path, label in found.items()}


def _read_progress(run: RunFolder) -> dict[str, np.ndarray]:
    """Return steps, seconds and return, from the rows of `progress.csv` that have all three.

    A game's run also has its teams' returns and any rating, with NaN where a row lacks them.
    A file that cannot be read gives a warning and no rows.
    """
    path = run.path / PROGRESS
    columns = (*AXES.values(), RETURN)
    reader = ProgressReader(path)
    names = list(columns)
    points: list[list[float]] = []
    try:
        for row in reader.new_rows(include_unfinished=True):
            if not points:
                names = [*columns, *team_columns(row.columns).values(), RATING]
                places = {name: place for place, name in enumerate(row.columns)}
                wanted = itemgetter(*(places.get(name, -1) for name in names))
                blanks = [""] * (len(row.columns) + 1)  # for short rows, and missing columns
            cells = wanted(row.cells + blanks)
            if all(cells[: len(columns)]):
                points.append([float(cell) if cell else math.nan for cell in cells])
        if reader.columns and STEPS not in reader.columns:
            raise ValueError(f"its first line has no {STEPS} between commas")
    except RollcastError as error:
        log.warning("A run's returns are left out. %s", error)
        points = []
    except (OSError, ValueError) as error:
        log.warning("%s is left out: %s. Put back the file that Rollcast wrote.", path, error)
        points = []
    return dict(zip(names, np.reshape(points, (-1, len(names))).T, strict=True))


def _share_lowest(studies: Sequence[Study]) -> None:
    """Give each study the lowest value in each column of any run on its environment."""
    by_environment: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for study in studies:
        if study.settings:  # a job that was refused before it began has no environment
            study.lowest = lowest = by_environment[study.env_id]
            for progress in study.progress.values():
                for column, values in progress.items():
                    if len(known := values[np.isfinite(values)]):
                        lowest[column] = min(known.min(), lowest.get(column, math.inf))


def label_studies(studies: Sequence[Study]) -> None:
    """Keep the sweep's labels if they tell the studies apart, or else label by settings."""
    labels = [study.label for study in studies]
    if all(labels) and len(set(labels)) == len(labels):
        return
    by_pair = defaultdict(list)
    for study in studies:
        if study.settings:
            by_pair[study.agent, study.env_id].append(study)
    for peers in by_pair.values():
        keys = {key for peer in peers for key in peer.settings}
        usual = {key: _commonest([repr(peer.settings.get(key)) for peer in peers]) for key in keys}
        for study in peers:
            study.label = _label_from_settings(study, usual)


def _label_from_settings(study: Study, usual: dict[str, str | None]) -> str:
    """Name the agent, the environment, and each setting whose `repr` is not the usual one."""
    unusual = {
        key: "null" if value is None else value
        for key, value in study.settings.items()
        if repr(value) != usual[key]
    }
    if unusual.get("agent.schedule_steps") == unusual.get("training.steps"):
        unusual.pop("agent.schedule_steps", None)  # by default it follows training.steps
    overrides = [f"{key}={value}" for key, value in unusual.items()]
    return " ".join([f"{study.agent} on {study.env_id}", *overrides])


def _commonest(values: Sequence[str]) -> str | None:
    """Return the most frequent value, or None if there is a tie."""
    modes = multimode(values)
    return modes[0] if len(modes) == 1 else None


def _read_settings(runs: Sequence[RunFolder]) -> dict[RunFolder, Settings]:
    """Return each run's settings. A damaged run gives a warning, unless every run is damaged."""
    readable = {}
    problems = []
    for run in runs:
        try:
            readable[run] = _compared_settings(run)
        except RollcastError as error:
            problems.append(error)
    if not readable:
        raise problems[0]
    for problem in problems:
        log.warning("A run is left out. %s", problem)
    return readable


def _compared_settings(run: RunFolder) -> Settings:
    saved = flatten(run.read_config()) if run.exists else {}
    return {key: value for key, value in saved.items() if not has_trait(key, Trait.NOT_COMPARED)}


def _is_replica_of(study: Study, run: RunFolder, settings: Settings) -> bool:
    """Return whether a run belongs to the study of the runs in the same parent folder.

    Their settings need not be equal: a queued run has some that are not resolved yet, and a resumed
    sweep may have changed others.
    """
    if not run.path.name.startswith("replica-"):
        return False
    return not _has_begun(run) or all(
        settings.get(key) == study.settings.get(key)
        for key in settings | study.settings
        if not has_trait(key, Trait.MAY_CHANGE_ON_RESUME)
    )


def _is_run(folder: Path) -> bool:
    """Tell a run's folder from any other that has a `config.yaml`."""
    return any((folder / name).exists() for name in ("checkpoints", LOG, "slurm"))


def _has_begun(run: RunFolder) -> bool:
    return (run.path / LOG).exists()


def _natural_order(path: Path) -> list[tuple[int, str]]:
    """Return a sort key that puts config-10 after config-9."""
    return [(len(part), part) for part in path.parts]
