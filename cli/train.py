"""`rollcast train` and `learner`."""

import sys
from argparse import Namespace

from rollcast.deploy.mpi import join_world, launch
from rollcast.experiments.overrides import parse
from rollcast.experiments.presets import compose
from rollcast.experiments.training import train_rank
from rollcast.learner.collective import AgreedError, MpiWorld, Solo, together
from rollcast.learner.loop import Outcome
from rollcast.runtime.errors import explain


def run(arguments: Namespace) -> int:
    if world := join_world():
        return _as_one_of(world, arguments.overrides)
    settings = parse(arguments.overrides)
    if (ranks := compose(settings).layout.ranks or 1) > 1:
        return launch(ranks, arguments.overrides)
    return _status(train_rank(settings, Solo()))


def _as_one_of(world: MpiWorld, overrides: list[str]) -> int:
    try:
        return _status(train_rank(together(world, lambda: parse(overrides)), world))
    except AgreedError as error:
        if world.rank == 0:
            print(f"error: {error}", file=sys.stderr)
        return 1
    except BaseException as error:
        # The others know nothing of this, and would wait for this rank for ever.
        print(f"error: Rank {world.rank} failed.\n{explain(error)}", file=sys.stderr)
        world.abort()


def _status(outcome: Outcome) -> int:
    return 128 + outcome.signal if outcome.signal else 0
