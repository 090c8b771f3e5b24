"""Stores a run's test results: a file for each checkpoint and settings, and the latest apart."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from rollcast.experiments.run_folder import RunFolder
from rollcast.runtime.files import read_json
from rollcast.runtime.run_files import RESULTS

Results = dict[str, Any]
KEPT = "test-results"
_WHAT_WAS_TESTED = "checkpoint_steps", "environment_settings", "stochastic", "overrides"


def keep_results(run: RunFolder, results: Results) -> None:
    """Write a test's results. They replace only those of the same checkpoint and settings."""
    (run.path / KEPT).mkdir(exist_ok=True)
    latest = read_json(run.path / RESULTS)
    if latest and not (run.path / _file_of(latest)).exists():
        run.write_result(_file_of(latest), latest)
    run.write_result(_file_of(results), results)
    run.write_result(RESULTS, results)


def kept_results(run: RunFolder) -> list[Results]:
    """Return the results of all the run's tests, with the latest last."""
    files = [*sorted((run.path / KEPT).glob("*.json")), run.path / RESULTS]
    return list(filter(None, map(read_json, files)))


def current_results(run: RunFolder) -> list[Results]:
    """Return `kept_results`, without those that a test of a later checkpoint has outdated."""
    kept = kept_results(run)
    newest: dict[str | int | None, int] = {}
    for results in kept:
        asked = overrides_of(results).get("checkpoint")
        newest[asked] = max(newest.get(asked, 0), _steps_of(results))
    current = (x for x in kept if _steps_of(x) == newest[overrides_of(x).get("checkpoint")])
    return sorted(current, key=lambda results: "overrides" in results)


def overrides_of(results: Results) -> dict[str, Any]:
    return results.get("overrides", {})


def shared_overrides(runs: Iterable[RunFolder]) -> dict[str, Any]:
    """Return the overrides that every test of these runs has in common."""
    each = [overrides_of(results) for run in runs for results in current_results(run)]
    first = each[0] if each else {}
    return {k: x for k, x in first.items() if all(k in own and own[k] == x for own in each)}


def _steps_of(results: Results) -> int:
    return results.get("checkpoint_steps", 0)


def _file_of(results: Results) -> str:
    tested = json.dumps([results.get(key) for key in _WHAT_WAS_TESTED], sort_keys=True)
    return f"{KEPT}/{hashlib.sha256(tested.encode()).hexdigest()[:12]}.json"
