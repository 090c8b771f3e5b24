"""Compares groups of runs at one point in training."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from statistics import fmean
from typing import Any

from rollcast.experiments.evaluation.results import current_results, overrides_of, shared_overrides
from rollcast.experiments.reports.curves import Curves, ci95, with_failures
from rollcast.experiments.reports.studies import Study
from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.progress import RATING


def compare(studies: Sequence[Study], axis: str, at: float | None) -> list[dict[str, Any]]:
    """Return a row of results for each study, at `at` steps or seconds.

    Without `at`, the point is as far as all of an environment's healthy runs have got.
    """
    by_environment: defaultdict[str, Curves] = defaultdict(lambda: Curves([], []))
    for study in studies:
        curves = study.curves(axis)
        by_environment[study.env_id].healthy += curves.healthy
        by_environment[study.env_id].failed += curves.failed
    points = {env_id: at or curves.end for env_id, curves in by_environment.items()}
    shared = shared_overrides(run for study in studies for run in study.runs)
    rows = [_row_of(study, axis, points[study.env_id], shared) for study in studies]
    empty_row = dict.fromkeys(key for row in rows for key in row)
    return [empty_row | row for row in rows]


def caveats(studies: Sequence[Study], rows: Sequence[dict[str, Any]], axis: str) -> list[str]:
    """Return notes on the failed runs, and on what the rows that `compare` made leave out."""
    some_left_out = False
    some_went_further = False
    failed = 0
    for study, row in zip(studies, rows, strict=True):
        curves = study.curves(axis)
        failed += len(curves.failed)
        if row["runs"] < curves.count:
            some_left_out = True
        if row[axis] and any(curve.x[-1] > 2 * row[axis] for curve in curves.healthy):
            some_went_further = True
    notes = []
    if some_left_out:
        notes.append(f"Runs with no return at those {axis} are left out.")
    if some_went_further:
        notes.append("Some runs went much further than where they are compared.")
    if notes:
        notes.append(f"Choose the point with --{axis} N, or give fewer folders.")
    if failed:
        notes.append(
            f"Of the runs, {failed} failed. From there on, each counts with its last return, or "
            "with the lowest of its configuration if that is lower."
        )
    return notes


def _row_of(study: Study, axis: str, x: float, shared: Container[str]) -> dict[str, Any]:
    returns = study.curves(axis).at(x)
    scores = {"return": returns}
    for team, column in study.teams.items():
        scores[f"{team} return"] = study.curves(axis, column).at(x)
    if study.is_rated:
        scores["rating"] = study.curves(axis, RATING).at(x)
    states = Counter(study.states.values())
    row: dict[str, Any] = {
        "configuration": study.label,
        "state": ", ".join(f"{count} {state}" for state, count in sorted(states.items())),
        axis: None,
        "runs": len(returns),
    }
    if returns:
        row[axis] = round(x) if axis == "steps" else float(x)
    for name, values in (scores | _test_scores(study, shared)).items():
        row[name] = fmean(values) if values else None
        row[f"{name} ci95"] = ci95(values)
    return row


def _test_scores(study: Study, shared: Container[str]) -> dict[str, list[float]]:
    """Return the runs' test scores by column title.

    A task set's score is its first geometric mean if it has one, and otherwise its mean return.
    A failed run that was not tested counts with 0 for the one, and its last return for the other.
    """
    by_title: defaultdict[str, dict[RunFolder, float]] = defaultdict(dict)
    geometric = set()
    for run in study.runs:
        for title, task_set in _tested_sets(study, run, shared):
            means = task_set["geometric_means"]
            by_title[title][run] = next(iter(means.values()), task_set["mean_return"])
            if means:
                geometric.add(title)

    def last_score(run: RunFolder, title: str) -> float:
        curve = study.curve_of(run, "steps")
        return 0.0 if title in geometric else curve.returns[-1] if curve else math.inf

    failed = [run for run, state in study.states.items() if state == "failed"]
    return {
        title: with_failures(
            list(scores.values()), [last_score(run, title) for run in failed if run not in scores]
        )
        for title, scores in by_title.items()
    }


def _tested_sets(
    study: Study, run: RunFolder, shared: Container[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the title and the results of each task set, in each of a run's tests.

    The title names any settings of the test's own, but for the `shared` overrides.
    """
    for results in current_results(run):
        differences = [
            f"{key}={value}"
            for key, value in results["environment_settings"].items()
            if value != study.settings.get(f"environment.{key}")
        ]
        differences += [f"{k}={x}" for k, x in overrides_of(results).items() if k not in shared]
        if results["stochastic"]:
            differences.append("stochastic")
        for name, task_set in results.get("sets", {"test": results}).items():
            title = name if name.endswith("test") else f"test {name}"
            yield f"{title} ({' '.join(differences)})" if differences else title, task_set
