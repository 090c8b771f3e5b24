"""Groups runs that differ only in their seed, and compares the groups at one point in training."""

import csv
import logging
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from rollcast.experiments.config.overrides import Settings, flatten
from rollcast.experiments.config.schema import has_trait
from rollcast.experiments.evaluation.evaluator import RESULTS
from rollcast.experiments.run_folder import SWEEP, RunFolder
from rollcast.experiments.sweep_folder import Sweep
from rollcast.runtime.config import Trait
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import read_json
from rollcast.runtime.run_files import CONFIG, LOG, PROGRESS, RETURN, SECONDS, STEPS

log = logging.getLogger(__name__)
AXES = {"steps": STEPS, "seconds": SECONDS}
_NAMES = "agent.name", "environment.id"


@dataclass
class Study:
    """One configuration's runs."""

    settings: Settings
    label: str = ""
    runs: list[RunFolder] = field(default_factory=list)

    @cached_property
    def progress(self) -> list[dict[str, np.ndarray]]:
        """A run that failed is counted, but not averaged."""
        return [read_progress(run) for run in self.runs if run.state != "failed"]


def find_studies(folders: Sequence[str]) -> list[Study]:
    labels: dict[Path, str] = {}
    for folder in (Path(text).expanduser() for text in folders):
        found = {file.parent: "" for file in folder.glob(f"**/{CONFIG}") if _is_a_runs(file)}
        for sweep in (Sweep.open(file.parent) for file in folder.glob(f"**/{SWEEP}")):
            found |= {sweep.run_of(job).path: job.label for job in sweep.jobs}
        if not found:
            raise RollcastError(
                f"There is no run in {folder}. Give a folder that has some below it."
            )
        labels |= {path.resolve(): label for path, label in found.items()}
    studies: dict[str, Study] = {}
    by_parent: dict[Path, Study] = {}
    runs = map(RunFolder, sorted(labels, key=_naturally))
    for run, settings in _readable(sorted(runs, key=lambda run: not _has_begun(run))).items():
        study = by_parent.get(run.path.parent)
        if study and not _is_replica_of(study, run, settings):
            study = None
        key = repr(sorted(settings.items())) if settings else str(run.path.parent)
        study = study or studies.setdefault(key, Study(settings))
        study.label = study.label or labels[run.path]
        study.runs.append(run)
        by_parent.setdefault(run.path.parent, study)
    ordered = sorted(studies.values(), key=lambda study: _naturally(study.runs[0].path))
    _label(ordered)
    return ordered


def read_progress(run: RunFolder) -> dict[str, np.ndarray]:
    """Return the axes, and the mean return of the last 100 episodes, wherever there is one."""
    path = run.path / PROGRESS
    columns = (*AXES.values(), RETURN)
    points = []
    try:
        with (
            suppress(FileNotFoundError),
            path.open(newline="", encoding="utf-8-sig", errors="replace") as file,
        ):
            rows = csv.DictReader(file, skipinitialspace=True)
            if rows.fieldnames and STEPS not in rows.fieldnames:
                raise ValueError(f"its first line has no {STEPS} between commas")
            cells = ([row.get(column) for column in columns] for row in rows)
            points = [np.array(point, float) for point in cells if all(point)]
    except (OSError, ValueError, csv.Error) as error:
        log.warning("%s is left out: %s. Put back the file that Rollcast wrote.", path, error)
    return dict(zip(columns, np.reshape(points, (-1, len(columns))).T, strict=True))


def curves_of(study: Study, axis: str) -> list[np.ndarray]:
    """Return [2, N] for each run that has any: the axis, and the return."""
    return [np.array([own[AXES[axis]], own[RETURN]]) for own in study.progress if own[RETURN].size]


def interval(values: Sequence[float]) -> float | None:
    """Return half the width of Student's 95% interval for their mean."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit

    return float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))


def compare(studies: Sequence[Study], axis: str, at: float | None) -> list[dict[str, Any]]:
    """Return a row for each. Without `at`, it is as far as an environment's runs have all got."""
    curves = [curves_of(study, axis) for study in studies]
    reach: dict[Any, float] = {}
    for study, own in zip(studies, curves, strict=True):
        name = study.settings.get("environment.id")
        reach[name] = min([reach.get(name, math.inf), *(curve[0, -1] for curve in own)])
    rows = []
    for study, own in zip(studies, curves, strict=True):
        x = at or reach[study.settings.get("environment.id")]
        returns = [float(np.interp(x, *curve)) for curve in own if curve[0, 0] <= x <= curve[0, -1]]
        states = Counter(run.state for run in study.runs)
        row = {
            "configuration": study.label,
            "state": ", ".join(f"{count} {state}" for state, count in sorted(states.items())),
            axis: (round(x) if axis == "steps" else float(x)) if returns else None,
            "runs": len(returns),
        }
        for name, values in {"return": returns, **_test_scores(study)}.items():
            row |= {name: fmean(values) if values else None, f"{name} ci95": interval(values)}
        rows.append(row)
    columns = dict.fromkeys(key for row in rows for key in row)
    return [columns | row for row in rows]


def caveats(studies: Sequence[Study], rows: Sequence[dict[str, Any]], axis: str) -> list[str]:
    """Return what a reader of these rows would not guess."""
    pairs = [(row, curves_of(study, axis)) for study, row in zip(studies, rows, strict=True)]
    notes = []
    if any(row["runs"] < len(curves) for row, curves in pairs):
        notes.append(f"Runs with no return at those {axis} are left out.")
    if any(row[axis] and c[0, -1] > 2 * row[axis] for row, curves in pairs for c in curves):
        notes.append("Some runs went much further than where they are compared.")
    return notes and [*notes, f"Choose the point with --{axis} N, or give fewer folders."]


def _test_scores(study: Study) -> dict[str, list[float]]:
    """A task set is scored by its first ratio, if it has one. Unlike tests are kept apart."""
    scores: dict[str, list[float]] = {}
    for run in study.runs:
        if run.state == "failed" or not (results := read_json(run.path / RESULTS)):
            continue
        made = results["environment_settings"].items()
        changes = [f"{k}={x}" for k, x in made if x != study.settings.get(f"environment.{k}")]
        how = " ".join([*changes, *["stochastic"] * results["stochastic"]])
        for name, own in results.get("sets", {"test": results}).items():
            title = (name if name.endswith("test") else f"test {name}") + (how and f" ({how})")
            score = next(iter(own["geometric_means"].values()), own["mean_return"])
            scores.setdefault(title, []).append(score)
    return scores


def _label(studies: Sequence[Study]) -> None:
    """By a sweep's own overrides if those tell them apart, and otherwise by what is unusual."""
    if all(labels := [study.label for study in studies]) and len(set(labels)) == len(labels):
        return
    for study in (study for study in studies if study.settings):
        names = [study.settings.get(key) for key in _NAMES]
        alike = [s.settings for s in studies if [s.settings.get(key) for key in _NAMES] == names]
        unusual = {
            key: "null" if value is None else value
            for key, value in study.settings.items()
            if not _is_commonest(value, [settings.get(key) for settings in alike])
        }
        if unusual.get("agent.schedule_steps") == unusual.get("training.steps"):
            unusual.pop("agent.schedule_steps", None)
        words = (f"{key}={value}" for key, value in unusual.items())
        study.label = " ".join([f"{names[0]} on {names[1] or 'servers'}", *words])


def _is_commonest(value: Any, values: Sequence[Any]) -> bool:
    return all(values.count(value) > values.count(other) for other in values if other != value)


def _readable(runs: Sequence[RunFolder]) -> dict[RunFolder, Settings]:
    """One damaged run should not hide the others."""
    readable = {}
    problems = []
    for run in runs:
        try:
            readable[run] = _settings_of(run)
        except RollcastError as error:
            problems.append(error)
    if not readable:
        raise problems[0]
    for problem in problems:
        log.warning("A run is left out. %s", problem)
    return readable


def _settings_of(run: RunFolder) -> Settings:
    saved = flatten(run.read_config()) if run.exists else {}
    return {key: value for key, value in saved.items() if not has_trait(key, Trait.NOT_COMPARED)}


def _is_replica_of(sibling: Study, run: RunFolder, settings: Settings) -> bool:
    """One that has not begun has settings still open, and a resumed sweep may change some."""
    keys = (
        key for key in settings | sibling.settings if not has_trait(key, Trait.MAY_CHANGE_ON_RESUME)
    )
    alike = all(settings.get(key) == sibling.settings.get(key) for key in keys)
    return run.path.name.startswith("replica-") and (alike or not _has_begun(run))


def _is_a_runs(config: Path) -> bool:
    return any((config.parent / name).exists() for name in ("checkpoints", LOG, "slurm"))


def _has_begun(run: RunFolder) -> bool:
    return (run.path / LOG).exists()


def _naturally(path: Path) -> list[tuple[int, str]]:
    """So that config-10 comes after config-9."""
    return [(len(part), part) for part in path.parts]
