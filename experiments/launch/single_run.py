"""Starts one run: in this process, on ranks that it launches, or as a Slurm job."""

import json
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NoReturn

from rollcast.deploy.mpi import allocated_nodes, join_world, launch
from rollcast.deploy.rank_restarts import is_death, note_run
from rollcast.deploy.slurm import requeue_this_job
from rollcast.experiments.composer.auto_layout import with_auto_mapping
from rollcast.experiments.config.conflicts import check_divides
from rollcast.experiments.config.overrides import Settings, unescaped
from rollcast.experiments.config.resolve import resolve
from rollcast.experiments.config.schema import Config
from rollcast.experiments.launch.caller_pipes import join_caller, launch_with_pipes
from rollcast.experiments.launch.slurm_job import submit_run
from rollcast.experiments.run_folder import RunFolder
from rollcast.experiments.training.rank import train_rank
from rollcast.experiments.training.start_point import FOLDER_VARIABLE
from rollcast.learner.collective import (
    CollectiveError,
    SingleRank,
    World,
    on_all_ranks,
    on_rank_zero,
)
from rollcast.learner.reporting import Outcome
from rollcast.learner.steering import Notify
from rollcast.proto.text import printable_lines
from rollcast.runtime.children import discard_spares
from rollcast.runtime.errors import RollcastError, explain
from rollcast.runtime.imports import objects_for_child
from rollcast.runtime.ownership import claim_process


def start(config: Config, settings: Settings, notify: Notify | None = None) -> int:
    """Train or submit the run, and return the exit status.

    `config` is what `resolve` made of `settings`. Ranks in other processes get only `settings`.
    `notify` reaches callbacks in this process. Without it, rank 0 makes those that `config` names.
    """
    if config.executor.type != "local":
        discard_spares()
    if config.executor.type == "slurm":
        return submit_run(config, settings, __name__)
    if config.executor.type == "debug":
        return _exit_status(train_rank(config, settings, SingleRank(), notify))
    if settings.get("layout.mapping") == "auto" and allocated_nodes() == 1:
        settings = with_auto_mapping(settings)
        config = resolve(settings)
    if (ranks := config.layout.ranks or allocated_nodes()) > 1:
        discard_spares()
        check_divides(config, ranks)
        arguments = [f"--settings={json.dumps(settings, default=str)}"]
        if notify or objects_for_child():
            return launch_with_pipes(ranks, arguments, notify)
        return _launch_noting_folder(config, ranks, arguments)
    return _exit_status(train_rank(config, settings, SingleRank(), notify))


def _launch_noting_folder(config: Config, ranks: int, arguments: list[str]) -> int:
    """Launch the ranks on a folder made here, so that the run resumes if a remote rank 0 dies."""
    folder = RunFolder.create(config)
    note_run(folder.path, config.environment.max_restarts)
    status = launch(ranks, arguments, variables={FOLDER_VARIABLE: str(folder.path)})
    if config.run_dir is None and folder.path.exists() and not is_death(status):
        folder.discard_if_blank()
    return status


def run_as_rank(
    read_settings: Callable[[], Settings], on_finish: Callable[[World, Outcome], None] | None = None
) -> int:
    """Train as one of the ranks that a launcher started, and return the exit status."""
    with ExitStack() as stack:
        ranks = join_world(stack)
        world = ranks or SingleRank()
        try:
            outcome = _train_in(world, read_settings, join_caller(world.rank, stack))
            if on_finish:
                on_finish(world, outcome)
            return _exit_status(outcome)
        except CollectiveError as error:
            if world.rank == 0:
                print(printable_lines(f"error: {error}"), file=sys.stderr)
            return 1
        except BaseException as error:
            if ranks is None:
                raise
            stack.close()
            # The others know nothing of this, and would wait for this rank for ever.
            if isinstance(error, KeyboardInterrupt):
                ranks.abort(128 + signal.SIGINT)
            print(
                printable_lines(f"error: Rank {world.rank} failed.\n{explain(error)}"),
                file=sys.stderr,
            )
            ranks.abort(1)


def _train_in(
    world: World, read_settings: Callable[[], Settings], notify: Notify | None
) -> Outcome:
    settings = on_all_ranks(world, read_settings)
    if settings.get("layout.mapping") == "auto":
        settings = on_rank_zero(world, partial(with_auto_mapping, settings, world.size))
    config = on_all_ranks(world, lambda: resolve(settings, world.size))
    return train_rank(config, settings, world, notify)


def _run_slurm_job(settings: Settings) -> NoReturn:
    """Train as one rank of a Slurm job.

    Slurm requeues a job that it pre-empts, but only warns one that is near its time limit, so
    this requeues the job itself after a warning.
    """

    def requeue_if_warned(world: World, outcome: Outcome) -> None:
        # A job that cannot finish one round in its time would be requeued for ever.
        if outcome.signal == signal.SIGUSR2 and outcome.rounds and world.rank == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # which a requeue sends to this job
            requeue_this_job()

    claim_process()
    run = RunFolder(Path(unescaped(settings["run_dir"])))
    status = 1
    try:
        status = run_as_rank(lambda: settings, requeue_if_warned)
    except RollcastError as error:
        print(printable_lines(f"error: {error}"), file=sys.stderr)
    finally:
        if status == 1:
            run.record_failure(f"The job failed. See {run.path / 'slurm'}.")
    sys.exit(status)


def _exit_status(outcome: Outcome) -> int:
    return 128 + outcome.signal if outcome.signal else 0


if __name__ == "__main__":
    _run_slurm_job(json.loads(sys.argv[1]))
