"""Runs a sweep's unfinished jobs: side by side here, one by one in this process, or on Slurm."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

from rollcast.deploy import slurm
from rollcast.experiments.config.overrides import Settings, is_dry_run
from rollcast.experiments.config.presets import make_config
from rollcast.experiments.config.schema import Config
from rollcast.experiments.launch.single_run import start
from rollcast.experiments.launch.sweeps import MAY_CHANGE, Job, Sweep, check, may_change
from rollcast.experiments.run_folder import SLURM_JOB, RunFolder
from rollcast.runtime.children import Child, stop_children
from rollcast.runtime.errors import RollcastError, explain
from rollcast.runtime.files import read_json
from rollcast.runtime.lifeline import Channel, run_child
from rollcast.runtime.machine import usable_cores
from rollcast.runtime.signals import STOP_SIGNALS, StopRequest, deferred_stop

_POLL_S = 0.05
_STOPPED = {128 + number for number in STOP_SIGNALS}


class _Task(NamedTuple):
    job: Job
    run: RunFolder
    settings: Settings
    config: Config


def dry_run(jobs: list[Job]) -> int:
    """`executor=noop`. Return the exit status."""
    problems = 0
    for job in jobs:
        try:
            check(job.settings)
            _say(job, "can start")
        except RollcastError as error:
            problems += 1
            _say(job, f"error: {error}")
    return int(problems > 0)


def execute(sweep: Sweep, overrides: Settings) -> int:
    """Return the exit status."""
    sweep = Sweep(sweep.path.absolute(), sweep.jobs, sweep.working_folder)
    folder = sweep.working_folder if Path(sweep.working_folder).is_dir() else "."
    _check_overrides(overrides)
    with RunFolder(sweep.path).locked(), chdir(folder), deferred_stop() as stop:
        if is_dry_run(overrides):
            return dry_run([job for job in sweep.jobs if sweep.run_of(job).state != "done"])
        tasks = list(_unfinished(sweep, overrides))
        submitted = [task for task in tasks if task.config.executor.type == "slurm"]
        for task in (task for task in tasks if task.config.executor.type in ("slurm", "debug")):
            if not stop.signal:
                _run_here(task, stop)
        _side_by_side([task for task in tasks if task.config.executor.type == "local"], stop)
        stop.at_once = True
        for task in submitted:
            if task.config.executor.block and (job := _slurm_job(task.run)):
                slurm.wait_for_job(job)
                if task.run.state != "done":
                    _fail(task.job, task.run, f"It ended early. See {task.run.path / 'slurm'}.")
    if stop.signal:
        return 128 + stop.signal
    return int(
        any(
            sweep.run_of(job).state in ("failed", "stopped") and not _slurm_job(sweep.run_of(job))
            for job in sweep.jobs
        )
    )


def _check_overrides(overrides: Settings) -> None:
    """A sweep's jobs stay comparable, so only how they are run may change."""
    for key in overrides:
        if not may_change(key):
            raise RollcastError(
                f"{key} cannot change when a sweep is resumed, but only "
                f"{', '.join(name.rstrip('.') for name in MAY_CHANGE)}. Start a new sweep, or "
                "resume one of its runs by its own folder."
            )
    make_config(overrides)  # or a slip would be taken for every job's failure


def _unfinished(sweep: Sweep, overrides: Settings) -> Iterator[_Task]:
    for job in sweep.jobs:
        run = sweep.run_of(job)
        if run.state in ("done", "running") or _slurm_job(run):
            continue
        run.path.mkdir(parents=True, exist_ok=True)
        settings = job.settings | overrides | {"run_dir": str(run.path), "resume": "auto"}
        try:
            config = check(settings)
        except RollcastError as error:
            _fail(job, run, str(error))
            continue
        if config.executor.type == "noop":
            _say(job, "can start")
            continue
        if not run.exists:
            run.write_config(config)
        run.note_failure(None)
        yield _Task(job, run, settings, config)


def _slurm_job(run: RunFolder) -> str | None:
    """Return the id of its job, if that is waiting or running."""
    job = (read_json(run.path / SLURM_JOB) or {}).get("id")
    return job if job and slurm.is_queued(job) else None


def _run_here(task: _Task, stop: StopRequest) -> None:
    _say(task.job, "starting")
    try:
        status = start(task.settings | {"executor.block": False})
    except Exception as error:
        _fail(task.job, task.run, explain(error))
    else:
        stop.signal = stop.signal or max(0, status - 128)


def _side_by_side(tasks: list[_Task], stop: StopRequest) -> None:
    """Each job is kept to cores of its own, and sizes itself to those."""
    free = usable_cores()
    everything = len(usable_cores())
    running: dict[Child, tuple[_Task, list[int]]] = {}
    share = max(1, everything // max(1, len(tasks)))
    waiting = list(tasks)
    told = False
    try:
        while running or (waiting and not stop.signal):
            while (
                waiting
                and not stop.signal
                and (need := _cores_for(waiting[0].config, share, everything)) <= len(free)
            ):
                task = waiting.pop(0)
                cores = free[:need]
                free = free[need:]
                spec = {"settings": task.settings, "cores": cores}
                log = task.run.log_of("job")
                running[
                    Child(
                        "Its process", "rollcast.experiments.launch.sweep_executor", spec, log=log
                    )
                ] = (
                    task,
                    cores,
                )
                _say(task.job, "started")
            if stop.signal and not told:
                told = True
                for child in running:
                    child.interrupt()
            for child in [child for child, (task, _) in running.items() if _has_ended(child, task)]:
                stop_children([child])
                free += running.pop(child)[1]
            time.sleep(_POLL_S)
    finally:
        stop_children(running)


def _cores_for(config: Config, share: int, everything: int) -> int:
    port = (config.layout.bind or "*").rpartition(":")[2]
    if config.environment.servers or port not in ("*", "0"):
        return everything  # a server, or a port, is one run's at a time
    ranks = config.layout.ranks or 1
    each = config.executor.cpus
    return min(everything, ranks * each if each else max(ranks, share))


def _has_ended(child: Child, task: _Task) -> bool:
    try:
        if (report := child.report()) is None:
            return False
        if report["status"] not in (0, *_STOPPED):
            raise RollcastError(f"See {task.run.log_of('job')}")
        _say(task.job, "stopped" if report["status"] else "done")
    except RollcastError as error:
        _fail(task.job, task.run, str(error))
    return True


def _fail(job: Job, run: RunFolder, cause: str) -> None:
    run.note_failure(cause)
    _say(job, f"failed: {cause}")


def _say(job: Job, text: str) -> None:
    print("  ".join(filter(None, [job.folder, job.label, text])), flush=True)


def main(spec: dict[str, Any], parent: Channel) -> None:
    if sys.platform == "linux":
        os.sched_setaffinity(0, spec["cores"])
    try:
        parent.send({"status": start(spec["settings"])})
    except (KeyboardInterrupt, SystemExit):  # stopped before it had begun
        parent.send({"status": 128 + signal.SIGTERM})


if __name__ == "__main__":
    run_child(main)
