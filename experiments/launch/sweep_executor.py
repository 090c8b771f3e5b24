"""Runs a sweep's unfinished jobs, each on the executor that it names."""

from collections.abc import Iterator
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

from rollcast.deploy import slurm
from rollcast.experiments.config.files import absent_agent_keys
from rollcast.experiments.config.overrides import Settings, escaped, flatten, is_dry_run
from rollcast.experiments.config.resolve import resolve
from rollcast.experiments.config.schema import has_trait, keys_with
from rollcast.experiments.launch.jobs import dry_run, print_status, resolve_and_check
from rollcast.experiments.launch.local_jobs import PendingJob, fail_job, run_side_by_side
from rollcast.experiments.launch.single_run import start
from rollcast.experiments.run_folder import SLURM_JOB, RunFolder
from rollcast.experiments.sweep_folder import Sweep
from rollcast.runtime.children import discard_spares
from rollcast.runtime.config import Trait, updated
from rollcast.runtime.errors import RollcastError, explain
from rollcast.runtime.files import read_json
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
                _start_from_this_process(pending, stop)
        run_side_by_side([job for job in jobs if job.config.executor.type == "local"], stop)
        stop.at_once = True
        for pending in jobs:
            if pending.config.executor.type == "slurm" and pending.config.executor.block:
                _wait_for_slurm(pending)
    if stop.signal:
        return 128 + stop.signal
    runs = map(sweep.run_of, sweep.jobs)
    return int(any(run.state in ("failed", "stopped") and not _slurm_job(run) for run in runs))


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
        if run.state in ("done", "running") or _slurm_job(run):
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
    """Return the agent's settings for a job that an older release queued, and for no other.

    Newer tuning and defaults would make it unlike the sweep's finished jobs.
    """
    saved = flatten({"agent": run.read_config().get("agent", {})}) if run.exists else {}
    absent = absent_agent_keys(str(saved.pop("agent.name", None)))
    return absent | saved if absent.keys() - saved.keys() else {}


def _start_from_this_process(pending: PendingJob, stop: StopRequest) -> None:
    """Train an `executor=debug` job, or submit a Slurm one without waiting for it."""
    print_status(pending.job, "starting")
    config = updated(pending.config, executor=updated(pending.config.executor, block=False))
    try:
        status = start(config, pending.settings | {"executor.block": False})
    except Exception as error:
        fail_job(pending.job, pending.run, explain(error))
    else:
        stop.signal = stop.signal or max(0, status - 128)


def _wait_for_slurm(pending: PendingJob) -> None:
    run = pending.run
    if job_id := _slurm_job(run):
        slurm.wait_for_job(job_id)
        if run.state != "done":
            fail_job(pending.job, run, f"It ended early. See {run.path / 'slurm'}.")


def _slurm_job(run: RunFolder) -> str | None:
    """Return the id of the run's Slurm job, if that is waiting or running."""
    job_id = (read_json(run.path / SLURM_JOB) or {}).get("id")
    return job_id if job_id and slurm.is_queued(job_id) else None
