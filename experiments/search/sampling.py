"""Has Optuna choose and prune trials, and then trains the best few again on fresh seeds."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from rollcast.experiments.reports.curves import ci95, with_failures
from rollcast.experiments.reports.tables import as_text
from rollcast.experiments.search.folder import Search, Trial
from rollcast.experiments.search.space import Range, as_words
from rollcast.experiments.search.trials import TrialRunner
from rollcast.runtime.seeding import stream

_STATES = {"done": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.PRUNED}
"""Optuna's state for each of ours. A failure counts as pruned, or TPE would draw its like again."""
_FRESH_SEEDS = 100_000
"""The offset from the search's seed to the fresh seeds, which no trial has used."""
_UNPRUNED_TENTHS = 3
_UNPRUNED_TRIALS = 5


class _Sampler:
    """An Optuna study. It is rebuilt from the search's trials, so it needs no storage."""

    def __init__(self, search: Search, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        tune = search.tune
        samplers = optuna.samplers
        self._kind = samplers.TPESampler if tune.method == "tpe" else samplers.RandomSampler
        self._seed = seed
        median = optuna.pruners.MedianPruner(_UNPRUNED_TRIALS, _UNPRUNED_TENTHS)
        self._study = optuna.create_study(
            pruner=median if tune.prune else optuna.pruners.NopPruner(), direction=tune.direction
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

    def draw(self, folder: str, number: int) -> dict[str, Any]:
        """Draw a trial's values, with a seed of its own so that a resume changes no draw."""
        seed = stream(self._seed, "search", number).integers(2**32)
        self._study.sampler = self._kind(seed=int(seed))
        return self._ask(folder)

    def resume(self, trial: Trial) -> None:
        self._study.enqueue_trial(trial.values)
        self._ask(trial.folder)

    def prune_at(self, trial: Trial) -> int | None:
        """Report a trial's new points to Optuna. Return the tenth at which to prune it, if any."""
        if asked := self._asked.get(trial.folder):
            for tenth in range(self._reported[trial.folder] + 1, len(trial.curve) + 1):
                asked.report(trial.curve[tenth - 1], tenth)
                self._reported[trial.folder] = tenth
                if asked.should_prune():
                    return tenth
        return None

    def tell(self, trial: Trial) -> None:
        if asked := self._asked.pop(trial.folder, None):
            score = trial.score if trial.state == "done" else None
            self._study.tell(asked, score, _STATES[trial.state])

    def _ask(self, folder: str) -> dict[str, Any]:
        self._asked[folder] = self._study.ask(self._distributions)
        self._reported[folder] = 0
        return self._asked[folder].params


def search_by_sampling(runner: TrialRunner, seed: int) -> Trial | None:
    """Run the trials, and return the best. The first keeps the given settings, as a baseline."""
    search = runner.search
    sampler = _Sampler(search, seed)
    for trial in search.named("trial-"):
        if trial.state != "running":
            sampler.add_finished(trial)

    def trials() -> Iterator[Trial]:
        for trial in search.named("trial-"):
            if trial.state == "running":
                if trial.values:
                    sampler.resume(trial)
                yield trial
        for number in range(len(search.named("trial-")), search.tune.trials):
            if runner.is_out_of_time:
                return
            values = sampler.draw(f"trial-{number}", number) if number else {}
            yield Trial(f"trial-{number}", values, {"seed": seed + number})

    runner.run(trials(), sampler.prune_at, sampler.tell)
    ranked = search.ranked("trial-")
    if runner.stop.signal or not ranked:
        return None
    return _best_on_fresh_seeds(runner, ranked[: search.tune.best], seed) or ranked[0]


def _best_on_fresh_seeds(runner: TrialRunner, best: list[Trial], seed: int) -> Trial | None:
    """Retrain the best trials on fresh seeds, in case they were lucky, and return the winner."""
    search = runner.search
    begun = {trial.folder: trial for trial in search.trials}
    checks = []
    for trial in best:
        for number in range(search.tune.seeds):
            folder = f"check/{trial.folder}/replica-{number}"
            extra = {"seed": seed + _FRESH_SEEDS + number, "testing.after_training": True}
            checks.append(begun.get(folder) or Trial(folder, trial.values, extra))
    runner.run(check for check in checks if check.state == "running")
    if runner.stop.signal or not best:
        return None
    rows: list[dict[str, Any]] = []
    for trial in best:
        own = search.named(f"check/{trial.folder}/")
        scores = _scores_of(own, search)
        rows.append(
            {
                "trial": trial.folder,
                "score": trial.score,
                "fresh seeds": fmean(scores),
                "fresh seeds ci95": ci95(scores),
                "failed": sum(check.state == "failed" for check in own),
                "settings": " ".join(as_words(trial.values)) or "as given",
            }
        )
    rows.sort(key=lambda row: (row["failed"], -search.tune.sign * row["fresh seeds"]))
    print(as_text(rows))
    return begun[rows[0]["trial"]]


def _scores_of(checks: list[Trial], search: Search) -> list[float]:
    """Return each check's score. One that failed before it had any gets the search's worst."""
    sign = search.tune.sign
    seen = (x for trial in search.trials for x in (*trial.curve, trial.score) if x is not None)
    worst = min(sign * x for x in seen)
    done = [sign * x.score for x in checks if x.score is not None]
    failed = [sign * x.curve[-1] if x.curve else worst for x in checks if x.score is None]
    return [sign * score for score in with_failures(done, failed)]


def _distribution(values: Range) -> Any:
    if values.kind == "choice":
        return CategoricalDistribution(values.values)
    if values.kind == "int":
        return IntDistribution(*values.values)
    low, high = values.values
    return FloatDistribution(low, high, log=values.kind == "log")
