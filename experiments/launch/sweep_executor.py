"""Runs a sweep's unfinished jobs, each on the executor that it names."""

from collections.abc import Iterator
from contextlib import chdir, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from rollcast.deploy import slurm
from rollcast.experiments.config.overrides import Settings, escaped, flatten, is_dry_run
from rollcast.experiments.config.resolve import resolve
from rollcast.experiments.config.schema import has_trait, keys_with
from rollcast.experiments.launch.executors import (
    run_jobs,
    slurm_ending,
    slurm_job_of,
    start_from_here,
)
from rollcast.experiments.launch.jobs import (
    Ending,
    PendingJob,
    dry_run,
    fail_job,
    print_status,
    resolve_and_check,
)
from rollcast.experiments.launch.local_jobs import LocalJobs
from rollcast.experiments.run_folder import RunFolder
from rollcast.experiments.sweep_folder import Sweep
from rollcast.runtime.children import discard_spares
from rollcast.runtime.config import Trait
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.migration import predates_defaults
from rollcast.runtime.signals import StopRequest, deferred_stop


def run_sweep(sweep: Sweep, overrides: Settings) -> int:
    """Run every job that is not done, running or queued on Slurm. Return the exit status."""
    discard_spares()
    sweep = replace(sweep, path=sweep.path.absolute())
    folder = sweep.working_folder if Path(sweep.working_folder).is_dir() else "."
    _check_overrides(overrides)
    with RunFolder(sweep.path).locked(), chdir(folder), deferred_stop() as stop:
        if is_dry_run(overrides):
            return dry_run([job for job in sweep.jobs if sweep.run_of(job).state != "done"])
        jobs = list(_pending_jobs(sweep, overrides))
        for pending in jobs:
            if pending.config.executor.type != "local" and not stop.signal:
                print_status(pending.job, "starting")
                _report_failure(start_from_here(pending, stop))
        _run_side_by_side([job for job in jobs if job.config.executor.type == "local"], stop)
        stop.at_once = True
        for pending in jobs:
            if pending.config.executor.type == "slurm" and pending.config.executor.block:
                _wait_for_slurm(pending)
    if stop.signal:
        return 128 + stop.signal
    runs = map(sweep.run_of, sweep.jobs)
    return int(any(run.state in ("failed", "stopped") and not slurm_job_of(run) for run in runs))


def _check_overrides(overrides: Settings) -> None:
    """Refuse overrides that would make a resumed sweep's jobs unlike its finished ones."""
    for key in overrides:
        if not has_trait(key, Trait.MAY_CHANGE_ON_RESUME):
            raise RollcastError(
                f"{key} cannot change when a sweep is resumed, but only "
                f"{', '.join(keys_with(Trait.MAY_CHANGE_ON_RESUME))}. Start a new sweep, or "
                "resume one of its runs by its own folder."
            )
    resolve(overrides)  # a typo is one error, and not a failure of every job


def _pending_jobs(sweep: Sweep, overrides: Settings) -> Iterator[PendingJob]:
    for job in sweep.jobs:
        run = sweep.run_of(job)
        if run.state in ("done", "running") or slurm_job_of(run):
            continue
        run.path.mkdir(parents=True, exist_ok=True)
        settings = job.settings | overrides | {"run_dir": escaped(str(run.path)), "resume": "auto"}
        try:
            settings = _as_first_queued(run) | settings
            config = resolve_and_check(settings)
        except RollcastError as error:
            fail_job(job, run, str(error))
            continue
        if config.executor.type == "noop":
            print_status(job, "can start")
            continue
        if not run.exists:
            run.write_config(config)
        run.record_failure(None)
        yield PendingJob(job, run, settings, config)


def _as_first_queued(run: RunFolder) -> Settings:
    """Return the stored agent settings of a job that the first release queued, or else {}.

    Newer tuning and defaults would make it unlike the sweep's finished jobs.
    """
    if not (run.exists and predates_defaults(run.stored_config())):
        return {}
    saved = flatten({"agent": run.read_config().get("agent", {})})
    return {key: value for key, value in saved.items() if key != "agent.name"}


def _run_side_by_side(jobs: list[PendingJob], stop: StopRequest) -> None:
    def announce(pending: PendingJob) -> None:
        print_status(pending.job, "started")

    with closing(LocalJobs(len(jobs))) as executor:
        for ending in run_jobs(executor, partial(next, iter(jobs), None), stop, announce):
            if ending and not _report_failure(ending):
                print_status(ending.pending.job, "stopped" if ending.status else "done")


def _report_failure(ending: Ending) -> bool:
    if ending.has_failed:
        fail_job(ending.pending.job, ending.pending.run, ending.cause)
    return ending.has_failed


def _wait_for_slurm(pending: PendingJob) -> None:
    if job_id := slurm_job_of(pending.run):
        slurm.wait_for_job(job_id)
        _report_failure(slurm_ending(pending))
