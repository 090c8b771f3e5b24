"""Lists a sweep's jobs or a search's trials for the viewer, each named by its settings."""

from contextlib import suppress
from pathlib import Path

from rollcast.experiments.run_folder import SWEEP
from rollcast.experiments.search.folder import SEARCH, Search
from rollcast.experiments.search.space import as_words
from rollcast.experiments.sweep_folder import Sweep
from rollcast.runtime.errors import RollcastError
from rollcast.viewer.overview import ListedRun, Listing, Overview


def open_overview(path: Path) -> Overview | None:
    """Return the overview of the sweep or search in a folder, or None if it holds neither."""
    if (path / SWEEP).is_file():
        jobs = Sweep.open(path).jobs
        runs = [ListedRun(job.folder, job.label, job.settings.get("seed")) for job in jobs]
        return Overview(path, lambda: Listing("sweep", runs))
    if not (path / SEARCH).is_file():
        return None
    search = Search.open(path)

    def list_trials() -> Listing:
        nonlocal search
        with suppress(RollcastError):  # if the folder goes, each run's row says so
            search = Search.open(path)
        return Listing("search", _trials_of(search), search.tune.metric)

    return Overview(path, list_trials)


def _trials_of(search: Search) -> list[ListedRun]:
    """List a search's trials, except those whose folders a population has deleted."""
    return [
        ListedRun(
            trial.folder,
            " ".join(as_words(trial.values)) or "the starting settings",
            trial.extra.get("seed"),
            trial.state if trial.state in ("pruned", "failed") else "",
            trial.score,
        )
        for trial in search.trials
        if search.tune.method != "population"
        or trial.state == "running"
        or search.run_of(trial).path.exists()
    ]
