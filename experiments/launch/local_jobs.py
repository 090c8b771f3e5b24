"""Runs a sweep's jobs side by side on this machine, each in a process with cores of its own."""

import os
import signal
import sys
import time
from typing import Any, NamedTuple

from rollcast.deploy.rank_restarts import DeathCount, is_death, wait_until_unlocked
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.config.resolve import resolve
from rollcast.experiments.config.schema import Config
from rollcast.experiments.launch.jobs import print_status
from rollcast.experiments.launch.single_run import start
from rollcast.experiments.run_folder import RunFolder
from rollcast.experiments.sweep_folder import Job
from rollcast.runtime.children import Child, stop_children
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import Channel, run_child
from rollcast.runtime.machine import usable_cores
from rollcast.runtime.signals import STOP_SIGNALS, StopRequest

_POLL_S = 0.05
_STOPPED_STATUSES = {128 + number for number in STOP_SIGNALS}


class PendingJob(NamedTuple):
    """A job that has been resolved and checked, and has yet to finish."""

    job: Job
    run: RunFolder
    settings: Settings
    config: Config


def fail_job(job: Job, run: RunFolder, cause: str) -> None:
    run.record_failure(cause)
    print_status(job, f"failed: {cause}")


def run_side_by_side(jobs: list[PendingJob], stop: StopRequest) -> None:
    """Start each job as soon as enough cores are free, and return when all have ended."""
    free_cores = usable_cores()
    total = len(free_cores)
    share = max(1, total // max(1, len(jobs)))
    waiting = list(jobs)
    running: dict[Child, tuple[PendingJob, list[int]]] = {}
    deaths = {x.run: DeathCount(x.run.path, x.config.environment.max_restarts) for x in jobs}
    interrupted = False
    try:
        while running or (waiting and not stop.signal):
            while waiting and not stop.signal:
                needed = _cores_needed(waiting[0].config, share, total)
                if needed > len(free_cores):
                    break
                pending = waiting.pop(0)
                cores = free_cores[:needed]
                del free_cores[:needed]
                running[_spawn(pending, cores)] = pending, cores
                print_status(pending.job, "started")
            if stop.signal and not interrupted:
                interrupted = True
                for child in running:
                    child.interrupt()
            for child, (pending, cores) in list(running.items()):
                if not (ending := _ending_of(child, pending)):
                    continue
                stop_children([child])
                del running[child]
                free_cores += cores
                status, cause = ending
                if is_death(status) and not stop.signal and deaths[pending.run].allows_restart():
                    print_status(pending.job, f"restarting: {cause}")
                    wait_until_unlocked(pending.run.path)
                    waiting.insert(0, pending)
                elif status in (0, *_STOPPED_STATUSES):
                    print_status(pending.job, "stopped" if status else "done")
                else:
                    fail_job(pending.job, pending.run, cause)
            time.sleep(_POLL_S)
    finally:
        stop_children(running)


def _cores_needed(config: Config, share: int, total: int) -> int:
    port = (config.layout.bind or "*").rpartition(":")[2]
    if config.environment.servers or port not in ("*", "0"):
        return total  # only one run at a time can have a server or a port
    ranks = config.layout.ranks or 1
    per_rank = config.executor.cpus
    return min(total, ranks * per_rank if per_rank else max(ranks, share))


def _spawn(pending: PendingJob, cores: list[int]) -> Child:
    spec = {"settings": pending.settings, "cores": cores}
    return Child("Its process", __name__, spec, log=pending.run.log_path("job"))


def _ending_of(child: Child, pending: PendingJob) -> tuple[int, str] | None:
    """If a job's process has ended, return its status and what to say if that is a failure."""
    try:
        report = child.report()
    except RollcastError as error:
        return child.status or 1, str(error)
    return (report["status"], f"See {pending.run.log_path('job')}") if report else None


def main(spec: dict[str, Any], parent: Channel) -> None:
    """Train one job, in its own process. The run sizes itself to the cores that it is given."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, spec["cores"])
    try:
        parent.send({"status": start(resolve(spec["settings"]), spec["settings"])})
    except (KeyboardInterrupt, SystemExit):  # stopped before it had begun
        parent.send({"status": 128 + signal.SIGTERM})


if __name__ == "__main__":
    run_child(main)
