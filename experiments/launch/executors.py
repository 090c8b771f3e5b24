"""Starts jobs and reports their endings, in the same way for each kind of executor."""

import time
from collections.abc import Callable, Iterator
from typing import Protocol

from rollcast.deploy import slurm
from rollcast.experiments.config.schema import Config
from rollcast.experiments.launch.jobs import Ending, PendingJob
from rollcast.experiments.launch.single_run import start
from rollcast.experiments.run_folder import SLURM_JOB, RunFolder
from rollcast.runtime.config import updated
from rollcast.runtime.errors import explain
from rollcast.runtime.files import read_json
from rollcast.runtime.signals import StopRequest

_POLL_S = 0.05
_SLURM_POLL_S = 5.0


class Executor(Protocol):
    def has_room(self, config: Config) -> bool: ...

    def start(self, pending: PendingJob) -> None: ...

    def cut_short(self, pending: PendingJob) -> None:
        """Ask a job to save a checkpoint and end."""

    def interrupt_all(self) -> None:
        """End every job that depends on this command, which is stopping."""

    def take_ended(self) -> list[Ending]: ...

    def close(self) -> None: ...


def run_jobs(
    executor: Executor,
    next_job: Callable[[], PendingJob | None],
    stop: StopRequest,
    on_start: Callable[[PendingJob], None] = lambda _: None,
) -> Iterator[Ending | None]:
    """Start jobs as there is room, until none is running and `next_job` gives None.

    Yield each ending, and None between polls.
    """
    waiting = None
    running = 0
    is_interrupted = False
    while True:
        while not stop.signal and (waiting := waiting or next_job()):
            if not executor.has_room(waiting.config):
                break
            on_start(waiting)
            executor.start(waiting)
            waiting = None
            running += 1
        if not running:
            return
        if stop.signal and not is_interrupted:
            is_interrupted = True
            executor.interrupt_all()
        ended = executor.take_ended()
        running -= len(ended)
        yield from ended
        if not ended:
            yield None
            time.sleep(_POLL_S)


def start_from_here(pending: PendingJob, stop: StopRequest) -> Ending:
    """Train an `executor=debug` job, or submit a Slurm one without waiting for it."""
    config = updated(pending.config, executor=updated(pending.config.executor, block=False))
    try:
        status = start(config, pending.settings | {"executor.block": False})
    except Exception as error:
        return Ending(pending, 1, explain(error))
    stop.signal = stop.signal or max(0, status - 128)
    return Ending(pending, status)


def slurm_job_of(run: RunFolder) -> str | None:
    """Return the id of the run's Slurm job, if that is waiting or running."""
    job_id = (read_json(run.path / SLURM_JOB) or {}).get("id")
    return job_id if job_id and slurm.is_queued(job_id) else None


def slurm_ending(pending: PendingJob) -> Ending:
    """Return the `Ending` of a job that has left Slurm's queue."""
    run = pending.run
    return Ending(pending, int(run.state != "done"), f"It ended early. See {run.path / 'slurm'}.")


class JobsFromHere:
    """The `Executor` for `debug`, which trains a job as it starts it, and for `slurm`."""

    def __init__(self, side_by_side: int, stop: StopRequest) -> None:
        self._side_by_side = side_by_side
        self._stop = stop
        self._queued: list[PendingJob] = []
        self._ended: list[Ending] = []
        self._next_poll = 0.0

    def has_room(self, config: Config) -> bool:
        return len(self._queued) + len(self._ended) < self._side_by_side

    def start(self, pending: PendingJob) -> None:
        ending = None if slurm_job_of(pending.run) else start_from_here(pending, self._stop)
        if ending and (ending.status or pending.config.executor.type != "slurm"):
            self._ended.append(ending)
        else:
            self._queued.append(pending)

    def cut_short(self, pending: PendingJob) -> None:
        if job_id := slurm_job_of(pending.run):
            slurm.cancel(job_id)

    def interrupt_all(self) -> None:
        """Stop waiting for Slurm's jobs. They go on, and a resumed command finds them again."""
        self._ended += [Ending(pending, 128 + self._stop.signal) for pending in self._queued]
        self._queued = []

    def take_ended(self) -> list[Ending]:
        if time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + _SLURM_POLL_S
            for pending in [x for x in self._queued if not slurm_job_of(x.run)]:
                self._queued.remove(pending)
                self._ended.append(slurm_ending(pending))
        ended = self._ended
        self._ended = []
        return ended

    def close(self) -> None:
        pass
