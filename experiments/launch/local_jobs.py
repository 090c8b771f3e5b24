"""Runs jobs side by side on this machine, each in a process with cores of its own."""

import os
import signal
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollcast.accel.devices import load_backend
from rollcast.deploy.rank_restarts import DeathCount, is_death, wait_until_unlocked
from rollcast.experiments.config.resolve import resolve
from rollcast.experiments.config.schema import Config
from rollcast.experiments.launch.jobs import Ending, PendingJob, print_status
from rollcast.experiments.launch.single_run import start
from rollcast.proto.addresses import ipc_folder
from rollcast.runtime.children import Child, stop_children
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.lifeline import START_UP_S, Channel, run_child
from rollcast.runtime.machine import usable_cores
from rollcast.runtime.ownership import without_gc_of_imports
from rollcast.runtime.run_files import PROGRESS


@dataclass
class _Running:
    pending: PendingJob
    child: Child
    cores: tuple[int, ...]
    deaths: DeathCount
    is_one_process: bool
    started: float


class LocalJobs:
    """The `Executor` for `executor=local`. It starts a job again if a rank of it dies.

    If jobs are `short`, a process takes one after another. One that has a single core then does
    without actor processes, which would take longer to start than the job. The weights are the
    same. If such a job crashes or hangs, it goes on with processes.
    """

    def __init__(self, side_by_side: int, short: bool = False) -> None:
        self._free_cores = usable_cores()
        self._total = len(self._free_cores)
        self._share = max(1, self._total // max(1, side_by_side))
        self._short = short
        self._running: list[_Running] = []
        self._idle: dict[tuple[int, ...], Child] = {}
        self._is_stopping = False
        self._stack = ExitStack()
        self._scratch = self._stack.enter_context(ipc_folder()) if short else None
        """A folder for the jobs' sockets, which a one-process job could not remove if it died."""

    def has_room(self, config: Config) -> bool:
        return self._cores_needed(config) <= len(self._free_cores)

    def start(self, pending: PendingJob) -> None:
        needed = self._cores_needed(pending.config)
        cores = tuple(self._free_cores[:needed])
        del self._free_cores[:needed]
        deaths = DeathCount(pending.run.path, pending.config.environment.max_restarts)
        is_one_process = self._short and needed == 1 and _may_be_one_process(pending.config)
        self._spawn(pending, cores, deaths, is_one_process)

    def cut_short(self, pending: PendingJob) -> None:
        for running in self._running:
            if running.pending is pending:
                running.child.interrupt(signal.SIGUSR2)  # which it ignores between jobs

    def interrupt_all(self) -> None:
        self._is_stopping = True
        for running in self._running:
            running.child.interrupt()

    def take_ended(self) -> list[Ending]:
        ended = []
        for running in list(self._running):
            if running.is_one_process and _has_stalled(running):
                running.child.interrupt(signal.SIGKILL)
            if not (ending := _ending_of(running)):
                continue
            self._running.remove(running)
            if self._short and not (ending.has_failed or self._is_stopping):
                self._idle[running.cores] = running.child
            else:
                stop_children([running.child])
            pending = running.pending
            if (
                is_death(ending.status)
                and not self._is_stopping
                and running.deaths.allows_restart()
            ):
                print_status(pending.job, f"restarting: {ending.cause}")
                wait_until_unlocked(pending.run.path)
                self._spawn(pending, running.cores, running.deaths, is_one_process=False)
            else:
                self._free_cores = sorted([*self._free_cores, *running.cores])
                ended.append(ending)
        return ended

    def close(self) -> None:
        stop_children([*self._idle.values(), *(running.child for running in self._running)])
        self._stack.close()

    def _cores_needed(self, config: Config) -> int:
        port = (config.layout.bind or "*").rpartition(":")[2]
        if config.environment.servers or port not in ("*", "0"):
            return self._total  # only one run at a time can have a server or a port
        ranks = config.layout.ranks or 1
        per_rank = config.executor.cpus
        return min(self._total, ranks * per_rank if per_rank else max(ranks, self._share))

    def _spawn(
        self, pending: PendingJob, cores: tuple[int, ...], deaths: DeathCount, is_one_process: bool
    ) -> None:
        log = pending.run.log_path("job")
        settings = pending.settings
        if is_one_process:
            settings = {key: x for key, x in settings.items() if not key.startswith("executor")}
            settings["executor"] = "debug"
        spec = {"settings": settings, "cores": cores, "log": str(log)}
        if child := self._idle.pop(cores, None):
            child.channel.send(spec)
        else:
            child = Child("Its process", __name__, spec, scratch=self._scratch, log=log)
        self._running.append(_Running(pending, child, cores, deaths, is_one_process, time.time()))


def _may_be_one_process(config: Config) -> bool:
    layout = config.layout
    has_processes = layout.envs == "server" or layout.workers or layout.bind
    return not (config.environment.is_elsewhere or has_processes) and (layout.ranks or 1) == 1


def _has_stalled(running: _Running) -> bool:
    """Return whether a one-process job has logged nothing for longer than a step's time-out."""
    table = running.pending.run.path / PROGRESS
    heard_at = max(running.started, table.stat().st_mtime if table.exists() else 0)
    return time.time() - heard_at > running.pending.config.environment.step_timeout_s + START_UP_S


def _ending_of(running: _Running) -> Ending | None:
    pending = running.pending
    try:
        report = running.child.report()
    except RollcastError as error:
        return Ending(pending, running.child.status or 1, str(error))
    cause = f"See {pending.run.log_path('job')}"
    return Ending(pending, report["status"], cause) if report else None


def _train(spec: dict[str, Any]) -> int:
    with Path(spec["log"]).open("ab") as log:
        for output in (1, 2):
            os.dup2(log.fileno(), output)
    try:
        return start(resolve(spec["settings"]), spec["settings"])
    except (KeyboardInterrupt, SystemExit):  # stopped before it had begun
        return 128 + signal.SIGTERM


def main(spec: dict[str, Any], parent: Channel) -> None:
    """Train each job that the parent sends. A run sizes itself to the cores that it is given."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, spec["cores"])
    if spec["settings"].get("executor") == "debug":
        with without_gc_of_imports():  # now, since a job in this process may load users' code
            load_backend()
    while True:
        parent.send({"status": _train(spec)})
        spec = parent.receive(None)


if __name__ == "__main__":
    run_child(main)
