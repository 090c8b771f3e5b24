"""Groups runs that differ only in their seed, and compares the groups at one point in training."""

import csv
import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from rollcast.agents.common.interface import AgentConfig
from rollcast.agents.common.settings import ContinuousConfig, OffPolicyConfig, PolicyGradientConfig
from rollcast.experiments.config.overrides import Settings, flatten
from rollcast.experiments.config.schema import has_trait
from rollcast.experiments.run_folder import SWEEP, RunFolder
from rollcast.experiments.sweep_folder import Sweep
from rollcast.runtime.config import Trait
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import read_json
from rollcast.runtime.progress import RATING, RETURN, SECONDS, STEPS, ProgressReader, team_columns
from rollcast.runtime.run_files import CONFIG, LOG, PROGRESS, RESULTS

_FAMILIES: dict[str, type[AgentConfig]] = {
    "agent.noise_std": ContinuousConfig,
    "agent.buffer_size": OffPolicyConfig,
    "agent.entropy_coef": PolicyGradientConfig,
}
"""The settings that agents share, by a key that shows which they have."""
log = logging.getLogger(__name__)
AXES = {"steps": STEPS, "seconds": SECONDS}


class Curve(NamedTuple):
    """A run's mean return over its last 100 episodes, against steps or seconds."""

    x: np.ndarray
    returns: np.ndarray


@dataclass
class Study:
    """The runs of one configuration. They differ only in their seed."""

    settings: Settings
    label: str = ""
    runs: list[RunFolder] = field(default_factory=list)

    def curves(self, axis: str, column: str = RETURN) -> list[Curve]:
        """Return the curve of each run that has logged this column and has not failed."""
        found = [(run[AXES[axis]], run[column]) for run in self._progress if column in run]
        known = [(x, y, np.isfinite(y)) for x, y in found]
        return [Curve(x[rows], y[rows]) for x, y, rows in known if rows.any()]

    @property
    def agent(self) -> str:
        return str(self.settings.get("agent.name"))

    @property
    def env_id(self) -> str:
        return str(self.settings.get("environment.id") or "servers")

    @property
    def teams(self) -> dict[str, str]:
        """The column of each team's return, if the runs have several teams."""
        teams = team_columns(column for run in self._progress for column in run)
        return teams if len(teams) > 1 else {}

    @cached_property
    def _progress(self) -> list[dict[str, np.ndarray]]:
        return [_read_progress(run) for run in self.runs if run.state != "failed"]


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
    _set_labels(studies)
    return studies


def ci95(values: Sequence[float]) -> float | None:
    """Return half the width of Student's 95% confidence interval for the values' mean."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))


def compare(studies: Sequence[Study], axis: str, at: float | None) -> list[dict[str, Any]]:
    """Return a row of results for each study, at `at` steps or seconds.

    Without `at`, the point is the furthest that all the runs on an environment have reached.
    """
    reached: dict[Any, float] = {}
    for study in studies:
        env_id = study.settings.get("environment.id")
        ends = [curve.x[-1] for curve in study.curves(axis)]
        reached[env_id] = min([reached.get(env_id, math.inf), *ends])
    rows = [
        _row_of(study, axis, at or reached[study.settings.get("environment.id")])
        for study in studies
    ]
    empty_row = dict.fromkeys(key for row in rows for key in row)
    return [empty_row | row for row in rows]


def caveats(studies: Sequence[Study], rows: Sequence[dict[str, Any]], axis: str) -> list[str]:
    """Return warnings if the rows that `compare` made leave out some runs, or much of a run."""
    some_left_out = False
    some_went_further = False
    for study, row in zip(studies, rows, strict=True):
        curves = study.curves(axis)
        if row["runs"] < len(curves):
            some_left_out = True
        if row[axis] and any(curve.x[-1] > 2 * row[axis] for curve in curves):
            some_went_further = True
    notes = []
    if some_left_out:
        notes.append(f"Runs with no return at those {axis} are left out.")
    if some_went_further:
        notes.append("Some runs went much further than where they are compared.")
    if notes:
        notes.append(f"Choose the point with --{axis} N, or give fewer folders.")
    return notes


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
    extras: list[str] = []
    points: list[list[float]] = []
    try:
        for row in reader.new_rows(include_unfinished=True):
            by_column = row.by_column()
            cells = [by_column.get(column, "") for column in columns]
            if not points:
                extras = [*team_columns(row.columns).values(), RATING]
            if all(cells):
                cells += [by_column.get(column) or "nan" for column in extras]
                points.append([float(cell) for cell in cells])
        if reader.columns and STEPS not in reader.columns:
            raise ValueError(f"its first line has no {STEPS} between commas")
    except (OSError, ValueError, csv.Error) as error:
        log.warning("%s is left out: %s. Put back the file that Rollcast wrote.", path, error)
        points = []
    names = [*columns, *extras]
    return dict(zip(names, np.reshape(points, (-1, len(names))).T, strict=True))


def values_at(curves: Sequence[Curve], x: float) -> list[float]:
    return [float(np.interp(x, *curve)) for curve in curves if curve.x[0] <= x <= curve.x[-1]]


def _row_of(study: Study, axis: str, x: float) -> dict[str, Any]:
    returns = values_at(study.curves(axis), x)
    scores = {"return": returns}
    for team, column in study.teams.items():
        scores[f"{team} return"] = values_at(study.curves(axis, column), x)
    if ratings := study.curves(axis, RATING):
        scores["rating"] = values_at(ratings, x)
    states = Counter(run.state for run in study.runs)
    row: dict[str, Any] = {
        "configuration": study.label,
        "state": ", ".join(f"{count} {state}" for state, count in sorted(states.items())),
        axis: None,
        "runs": len(returns),
    }
    if returns:
        row[axis] = round(x) if axis == "steps" else float(x)
    for name, values in (scores | _test_scores(study)).items():
        row[name] = fmean(values) if values else None
        row[f"{name} ci95"] = ci95(values)
    return row


def _test_scores(study: Study) -> dict[str, list[float]]:
    """Return the runs' test scores by column title.

    A task set's score is its first geometric mean if it has one, and otherwise its mean return.
    Tests that were run with different settings get different columns.
    """
    scores: dict[str, list[float]] = {}
    for run in study.runs:
        results = read_json(run.path / RESULTS)
        if not results or run.state == "failed":
            continue
        differences = [
            f"{key}={value}"
            for key, value in results["environment_settings"].items()
            if value != study.settings.get(f"environment.{key}")
        ]
        if results["stochastic"]:
            differences.append("stochastic")
        for name, task_set in results.get("sets", {"test": results}).items():
            title = name if name.endswith("test") else f"test {name}"
            if differences:
                title += f" ({' '.join(differences)})"
            score = next(iter(task_set["geometric_means"].values()), task_set["mean_return"])
            scores.setdefault(title, []).append(score)
    return scores


def _set_labels(studies: Sequence[Study]) -> None:
    """Keep the sweep's labels if they tell the studies apart, or else label by settings."""
    labels = [study.label for study in studies]
    if all(labels) and len(set(labels)) == len(labels):
        return
    for study in studies:
        if study.settings:
            study.label = _label_from_settings(study, studies)


def _label_from_settings(study: Study, studies: Sequence[Study]) -> str:
    """Name the agent, the environment, and the settings that are unusual for that pair."""
    peers = [x.settings for x in studies if (x.agent, x.env_id) == (study.agent, study.env_id)]
    unusual = {
        key: "null" if value is None else value
        for key, value in study.settings.items()
        if not _is_commonest(value, [settings.get(key) for settings in peers])
    }
    if unusual.get("agent.schedule_steps") == unusual.get("training.steps"):
        unusual.pop("agent.schedule_steps", None)  # by default it follows training.steps
    overrides = [f"{key}={value}" for key, value in unusual.items()]
    return " ".join([f"{study.agent} on {study.env_id}", *overrides])


def _is_commonest(value: Any, values: Sequence[Any]) -> bool:
    return all(values.count(value) > values.count(other) for other in values if other != value)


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
    # An older run lacks some keys. A report imports no user's agent, so go by the keys it has.
    if family := _FAMILIES.get(next((key for key in _FAMILIES if key in saved), "")):
        saved = flatten({"agent": family.defaults_if_absent()}) | saved
    if saved:
        absent = {"agent": AgentConfig.defaults_if_absent(), "environment": {"state": False}}
        saved = flatten(absent) | saved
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
