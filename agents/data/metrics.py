"""Averages metrics over updates, or over ranks."""

from collections.abc import Sequence


def mean_metrics(history: Sequence[dict[str, float]]) -> dict[str, float]:
    """Return each metric's mean over the entries that have it."""
    columns: dict[str, list[float]] = {}
    for metrics in history:
        for name, value in metrics.items():
            columns.setdefault(name, []).append(value)
    return {name: sum(values) / len(values) for name, values in columns.items()}
