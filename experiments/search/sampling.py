"""Has Optuna choose and prune trials, and then trains the best few again on fresh seeds."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from rollcast.experiments.reports.curves import ci95
from rollcast.experiments.reports.tables import as_text
from rollcast.experiments.search.folder import Search, Trial
from rollcast.experiments.search.space import Range, as_words
from rollcast.experiments.search.trials import TrialRunner

_STATES = {"done": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
_FRESH_SEEDS = 100_000
"""Added to the search's seed, to be clear of every trial's."""
_UNPRUNED_TENTHS = 3
_UNPRUNED_TRIALS = 5


class _Sampler:
    """An Optuna study. It is rebuilt from the search's trials, so it needs no storage."""

    def __init__(self, search: Search, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        tune = search.tune
        kind = optuna.samplers.TPESampler if tune.method == "tpe" else optuna.samplers.RandomSampler
        median = optuna.pruners.MedianPruner(_UNPRUNED_TRIALS, _UNPRUNED_TENTHS)
        self._study = optuna.create_study(
            sampler=kind(seed=(seed + len(search.trials)) % 2**32),
            pruner=median if tune.prune else optuna.pruners.NopPruner(),
            direction=tune.direction,
        )
        self._distributions = {key: _distribution(x) for key, x in search.space.items()}
        self._asked: dict[str, optuna.Trial] = {}
        self._reported: dict[str, int] = {}

    def add_finished(self, trial: Trial) -> None:
        if trial.values:
            finished = optuna.trial.create_trial(
                state=_STATES[trial.state],
                value=trial.score,
                params=trial.values,
                distributions=self._distributions,
                intermediate_values=dict(enumerate(trial.curve, 1)),
            )
            self._study.add_trial(finished)

    def ask(self, folder: str, values: dict[str, Any] | None = None) -> dict[str, Any]:
        if values:
            self._study.enqueue_trial(values)
        self._asked[folder] = self._study.ask(self._distributions)
        self._reported[folder] = 0
        return self._asked[folder].params

    def should_prune(self, trial: Trial) -> bool:
        return self._report(trial) and self._asked[trial.folder].should_prune()

    def tell(self, trial: Trial) -> None:
        if self._report(trial):
            score = trial.score if trial.state == "done" else None
            self._study.tell(self._asked.pop(trial.folder), score, _STATES[trial.state])

    def _report(self, trial: Trial) -> bool:
        """Pass on any new points of the curve. Return False for a trial that was not asked for."""
        if not (asked := self._asked.get(trial.folder)):
            return False
        for tenth in range(self._reported[trial.folder], len(trial.curve)):
            asked.report(trial.curve[tenth], tenth + 1)
        self._reported[trial.folder] = len(trial.curve)
        return True


def search_by_sampling(runner: TrialRunner, seed: int) -> Trial | None:
    """Return the best trial. The first has the settings as they were given, to compare with."""
    search = runner.search
    sampler = _Sampler(search, seed)
    for trial in search.named("trial-"):
        if trial.state != "running":
            sampler.add_finished(trial)

    def trials() -> Iterator[Trial]:
        for trial in search.named("trial-"):
            if trial.state == "running":
                if trial.values:
                    sampler.ask(trial.folder, trial.values)
                yield trial
        for number in range(len(search.named("trial-")), search.tune.trials):
            if runner.is_out_of_time:
                return
            values = sampler.ask(f"trial-{number}") if number else {}
            yield Trial(f"trial-{number}", values, {"seed": seed + number})

    runner.run(trials(), sampler.should_prune, sampler.tell)
    ranked = search.ranked("trial-")
    if runner.stop.signal or not ranked:
        return None
    return _best_on_fresh_seeds(runner, ranked[: search.tune.best], seed) or ranked[0]


def _best_on_fresh_seeds(runner: TrialRunner, best: list[Trial], seed: int) -> Trial | None:
    """A trial may owe its score to its seed."""
    search = runner.search
    begun = {trial.folder: trial for trial in search.trials}
    checks = []
    for trial in best:
        for number in range(search.tune.seeds):
            folder = f"check/{trial.folder}/replica-{number}"
            extra = {"seed": seed + _FRESH_SEEDS + number, "testing.after_training": True}
            checks.append(begun.get(folder) or Trial(folder, trial.values, extra))
    runner.run(check for check in checks if check.state == "running")
    rows: list[dict[str, Any]] = []
    for trial in best:
        if scores := [x.score or 0.0 for x in search.ranked(f"check/{trial.folder}/")]:
            fresh = {"fresh seeds": fmean(scores), "fresh seeds ci95": ci95(scores)}
            fresh["failed"] = len(search.named(f"check/{trial.folder}/")) - len(scores)
            settings = " ".join(as_words(trial.values)) or "as given"
            rows.append(
                {"trial": trial.folder, "score": trial.score, **fresh, "settings": settings}
            )
    if runner.stop.signal or not rows:
        return None
    rows.sort(key=lambda row: (row["failed"], -search.tune.sign * row["fresh seeds"]))
    print(as_text(rows))
    return begun[rows[0]["trial"]]


def _distribution(values: Range) -> Any:
    if values.kind == "choice":
        return CategoricalDistribution(values.values)
    if values.kind == "int":
        return IntDistribution(*values.values)
    low, high = values.values
    return FloatDistribution(low, high, log=values.kind == "log")
