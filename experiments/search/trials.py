"""Runs a search's trials on its executor, and follows their curves."""

import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rollcast.experiments.config.schema import Config
from rollcast.experiments.launch.executors import Executor, JobsFromHere, run_jobs
from rollcast.experiments.launch.jobs import (
    Ending,
    PendingJob,
    fail_job,
    print_status,
    resolve_and_check,
)
from rollcast.experiments.launch.local_jobs import LocalJobs
from rollcast.experiments.search.folder import Search, Trial
from rollcast.experiments.search.space import as_words
from rollcast.experiments.sweep_folder import Job
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import NO_ROOM, WriteError, read_json, writing
from rollcast.runtime.machine import usable_cores
from rollcast.runtime.progress import RETURN, SECONDS, STEPS, ProgressReader
from rollcast.runtime.run_files import PROGRESS, RESULTS
from rollcast.runtime.signals import StopRequest

_MARKS = 10
_SLURM_JOBS = 8
_MAX_FIRST_FAILURES = 5


@dataclass
class _Followed:
    trial: Trial
    pending: PendingJob
    reader: ProgressReader
    latest: float | None = None
    is_pruned: bool = False


class TrialRunner:
    def __init__(self, search: Search, config: Config, stop: StopRequest) -> None:
        """Choose the executor. `config` is that of the search's settings, with no values drawn."""
        self.search = search
        self.stop = stop
        self._started = time.monotonic() - search.seconds
        self._followed: dict[str, _Followed] = {}
        self._executor: Executor
        kind = config.executor.type
        self._jobs = search.tune.jobs or (_SLURM_JOBS if kind == "slurm" else len(usable_cores()))
        if kind == "debug":
            self._jobs = 1
        if kind == "local":
            self._executor = LocalJobs(self._jobs, short=True)
        else:
            self._executor = JobsFromHere(self._jobs, stop)

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() - self._started >= (self.search.tune.seconds or math.inf)

    def run(
        self,
        trials: Iterator[Trial],
        prune_at: Callable[[Trial], int | None] = lambda _: None,
        on_end: Callable[[Trial], None] = lambda _: None,
    ) -> None:
        """Train each trial. The next is asked for only when it can start.

        `prune_at` returns how many points of a trial's curve show that it should stop, or None.
        """

        def next_job() -> PendingJob | None:
            while len(self._followed) < self._jobs and (trial := next(trials, None)):
                if pending := self._prepare(trial):
                    return pending
                on_end(trial)
            return None

        def prunes(followed: _Followed) -> bool:
            """Follow a trial, and return whether it is to be pruned now."""
            if followed.is_pruned:
                return False
            if self._read(followed) and (points := prune_at(followed.trial)):
                # What it does before it stops is ignored, or later draws would depend on timing.
                del followed.trial.curve[points:]
                followed.latest = followed.trial.curve[-1]
                followed.is_pruned = True
            return followed.is_pruned

        for ending in run_jobs(self._executor, next_job, self.stop):
            if ending:
                followed = self._followed.pop(ending.pending.job.folder)
                prunes(followed)
                self._finish(followed, ending)
                if followed.trial.state != "running":
                    on_end(followed.trial)
            for followed in self._followed.values():
                if prunes(followed):
                    self._executor.cut_short(followed.pending)

    def close(self) -> None:
        self._executor.close()
        self._save()

    def _prepare(self, trial: Trial) -> PendingJob | None:
        search = self.search
        if trial not in search.trials:
            search.trials.append(trial)
        self._save()
        run = search.run_of(trial)
        with writing(run.path):
            if trial.copy_of and not run.path.exists():
                _copy_run(search.path / trial.copy_of, run.path, search.path / ".partial")
            run.path.mkdir(parents=True, exist_ok=True)
        settings = search.settings_of(trial)
        job = Job(trial.folder, " ".join(as_words(trial.values)), settings)
        try:
            pending = PendingJob(job, run, settings, resolve_and_check(settings))
        except RollcastError as error:
            self._fail(trial, job, str(error))
            return None
        trial.curve = []
        self._followed[trial.folder] = _Followed(
            trial, pending, ProgressReader(run.path / PROGRESS)
        )
        return pending

    def _read(self, followed: _Followed) -> bool:
        """Take in a trial's new rows, and return whether its curve has grown."""
        curve = followed.trial.curve
        before = len(curve)
        limits = followed.pending.config.training
        for row in followed.reader.new_rows():
            cells = row.by_column()
            with suppress(KeyError, ValueError):  # the row lacks the metric
                if math.isfinite(value := float(cells[self.search.tune.metric])):
                    followed.latest = value
                    by_steps = float(cells[STEPS]) / (limits.steps or math.inf)
                    share = max(by_steps, float(cells[SECONDS]) / (limits.seconds or math.inf))
                    curve += [value] * (min(_MARKS - 1, int(_MARKS * share)) - len(curve))
        return len(curve) > before

    def _finish(self, followed: _Followed, ending: Ending) -> None:
        trial = followed.trial
        job, run, _, config = followed.pending
        metric = self.search.tune.metric
        trial.score = followed.latest
        if followed.is_pruned:
            trial.state = "pruned"
        elif ending.has_failed:
            _raise_if_disk_was_full(ending.cause, run.path)
            self._fail(trial, job, ending.cause)
        elif ending.status:
            return  # it was interrupted, and goes on when the search is resumed
        elif trial.score is None:
            cause = f"It logged no {metric}. Train for longer, or set tune.metric to a column of"
            self._fail(trial, job, f"{cause} {run.path / PROGRESS}.")
        else:
            trial.state = "done"
            if metric == RETURN and config.testing.after_training:
                trial.score = (read_json(run.path / RESULTS) or {}).get("mean_return", trial.score)
        if trial.state != "failed":
            print_status(job, f"{trial.state}: {trial.score:,.4g}")
        self._save()

    def _fail(self, trial: Trial, job: Job, cause: str) -> None:
        trial.state = "failed"
        trial.score = None
        fail_job(job, self.search.run_of(trial), cause)
        states = [other.state for other in self.search.trials if other.values]
        if states.count("failed") >= _MAX_FIRST_FAILURES and not {"done", "pruned"} & {*states}:
            raise RollcastError(f"The first {_MAX_FIRST_FAILURES} trials failed. The last: {cause}")

    def _save(self) -> None:
        self.search.seconds = time.monotonic() - self._started
        self.search.save()


def _copy_run(source: Path, target: Path, partial: Path) -> None:
    """Copy a member's run by way of `partial`, so that it appears whole or not at all."""
    # Another member's copy is a new run to a tracker.
    theirs = () if source.name == target.name else ("tracker-*.json", "wandb")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        shutil.copytree(source, partial, ignore=shutil.ignore_patterns(*theirs))
    except shutil.Error as error:
        shutil.rmtree(partial, ignore_errors=True)
        _raise_if_disk_was_full(str(error), target)
        raise
    target.parent.mkdir(exist_ok=True)
    partial.rename(target)


def _raise_if_disk_was_full(cause: str, folder: Path) -> None:
    """Raise if a trial failed for lack of disk space, which says nothing of its settings."""
    for number in NO_ROOM:
        if os.strerror(number) in cause:
            raise WriteError(number, os.strerror(number), str(folder))
