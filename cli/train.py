"""`rollcast train` and `learner`."""

import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import NoReturn

from rollcast.deploy.mpi import allocated_nodes, join_world, launch, launched_ranks
from rollcast.deploy.slurm import requeue_this_job
from rollcast.experiments.overrides import Settings, parse
from rollcast.experiments.resuming import configure
from rollcast.experiments.run_folder import RunFolder
from rollcast.experiments.submitting import submit_run
from rollcast.experiments.training import train_rank
from rollcast.learner.collective import AgreedError, Solo, World, together
from rollcast.learner.loop import Outcome
from rollcast.runtime.errors import RollcastError, explain


def run(arguments: Namespace) -> int:
    if launched_ranks():
        return _as_a_rank(lambda: _settings(arguments))
    settings = _settings(arguments)
    config = configure(settings)
    if config.executor.type == "slurm":
        return submit_run(settings, config, _in_a_job)
    if (ranks := config.layout.ranks or allocated_nodes()) > 1:
        resume = [f"--resume={arguments.resume}"] if arguments.resume else []
        return launch(ranks, [*resume, *arguments.overrides])
    return _status(train_rank(settings, Solo()))


def _settings(arguments: Namespace) -> Settings:
    settings = parse(arguments.overrides)
    if arguments.resume is None:
        return settings
    if "run_dir" in settings:
        raise RollcastError("--resume continues a run in its own folder. Leave run_dir out.")
    return settings | {"run_dir": str(RunFolder.find_one(arguments.resume).path), "resume": True}


def _as_a_rank(
    settings: Callable[[], Settings], then: Callable[[World, Outcome], None] | None = None
) -> int:
    ranks = join_world()
    world = ranks or Solo()
    try:
        outcome = train_rank(together(world, settings), world)
        if then:
            then(world, outcome)
        return _status(outcome)
    except AgreedError as error:
        if world.rank == 0:
            print(f"error: {error}", file=sys.stderr)
        return 1
    except BaseException as error:
        if ranks is None:
            raise
        # The others know nothing of this, and would wait for this rank for ever.
        if isinstance(error, KeyboardInterrupt):
            ranks.abort(128 + signal.SIGINT)
        print(f"error: Rank {world.rank} failed.\n{explain(error)}", file=sys.stderr)
        ranks.abort(1)


def _in_a_job(settings: Settings) -> NoReturn:
    """Slurm requeues a job that it pre-empts, but only warns one that is near its time limit."""

    def requeue_if_warned(world: World, outcome: Outcome) -> None:
        # One that could not finish a round in its time would come back for ever.
        if outcome.signal == signal.SIGUSR2 and outcome.rounds and world.rank == 0:
            requeue_this_job()

    sys.exit(_as_a_rank(lambda: settings, requeue_if_warned))


def _status(outcome: Outcome) -> int:
    return 128 + outcome.signal if outcome.signal else 0
