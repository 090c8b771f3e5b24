"""Each method's interquartile mean over environments, with its interval (Agarwal et al., 2021)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollcast.experiments.reports.methods import name_methods
from rollcast.experiments.reports.studies import Study
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.user_files import read_table

_RESAMPLES = 10_000
_COLUMNS = ["environment", "low", "high"]
Scales = Mapping[str, tuple[float, float]]
"""The returns that count as 0 and as 1, by environment."""
Returns = dict[str, dict[str, list[float]]]
"""Each run's return, by method and then by environment."""


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Return the mean along the last axis, without the lowest quarter and the highest."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(axis=-1)


def bootstrap_interval(by_environment: Sequence[np.ndarray]) -> tuple[float, float]:
    """Return the 95% interval of the interquartile mean. Runs are redrawn within environments."""
    rng = np.random.default_rng(0)
    drawn = np.hstack([rng.choice(runs, (_RESAMPLES, len(runs))) for runs in by_environment])
    low, high = np.percentile(interquartile_mean(drawn), [2.5, 97.5])
    return float(low), float(high)


def returns_by_method(
    studies: Sequence[Study], rows: Sequence[dict[str, Any]], axis: str
) -> Returns:
    """Return each run's return at the point of comparison. `rows` are those of `compare`."""
    returns: Returns = {}
    for study, method, row in zip(studies, name_methods(studies), rows, strict=True):
        if row[axis] is not None and (values := study.curves(axis).at(row[axis])):
            returns.setdefault(method, {}).setdefault(study.env_id, []).extend(values)
    return returns


def shared_environments(returns: Returns) -> list[str]:
    return sorted(set.intersection(*map(set, returns.values()))) if returns else []


def aggregate(returns: Returns, scales: Scales | None = None) -> list[dict[str, Any]]:
    """Return a row for each method, over the environments that every method has returns on.

    With no `scales`, an environment's runs span 0 to 1.
    """
    shared = shared_environments(returns)
    spans = {
        env: _span(env, [x for own in returns.values() for x in own[env]], scales) for env in shared
    }
    results = []
    for method, own in returns.items() if shared else ():
        scaled = [(np.array(own[env]) - low) / width for env, (low, width) in spans.items()]
        has_spread = any(len(runs) > 1 for runs in scaled)
        low, high = bootstrap_interval(scaled) if has_spread else (None, None)
        counts = {"method": method, "environments": len(shared), "runs": sum(map(len, scaled))}
        mean = float(interquartile_mean(np.concatenate(scaled)))
        results.append(counts | {"iqm": mean, "low": low, "high": high})
    return results


def method_caveats(returns: Returns) -> list[str]:
    """Return a warning for each method that lacks an environment, or weighs them unevenly."""
    every = {env for own in returns.values() for env in own}
    shared = shared_environments(returns)
    notes = []
    for method, own in returns.items():
        if missing := sorted(every - set(own)):
            notes.append(f"{method} has no return on {', '.join(missing)}.")
        if len({len(own[env]) for env in shared}) > 1:
            notes.append(f"{method} has more runs on some environments, so those count for more.")
    return notes


def read_scales(file: str) -> Scales:
    header, (name, *ends), lines = read_table(file, _COLUMNS)
    scales = {}
    for line in lines:
        line.check_width(len(header.cells))
        low, high = (
            line.number_at(x, title, signed=True)
            for x, title in zip(ends, _COLUMNS[1:], strict=True)
        )
        if low == high or line.text(name) in scales:
            raise line.error("give each environment once, with a low and a high that differ.")
        scales[line.text(name)] = low, high
    return scales


def _span(env_id: str, returns: list[float], scales: Scales | None) -> tuple[float, float]:
    if scales is not None and env_id not in scales:
        raise RollcastError(f"The file of --scales has no line for {env_id}. Add one.")
    low, high = scales[env_id] if scales else (min(returns), max(returns))
    return low, high - low or 1.0
