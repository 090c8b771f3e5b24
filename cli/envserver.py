"""`envserver`."""

import logging
import sys
from argparse import Namespace
from contextlib import suppress

from rollcast.envserver.server import serve
from rollcast.experiments.overrides import parse
from rollcast.experiments.presets import compose, presets
from rollcast.proto.addresses import Address
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.machine import usable_cores
from rollcast.runtime.signals import deferred_stop


def run(arguments: Namespace) -> int:
    bind = Address.parse(arguments.bind)
    if not (bind.is_private or arguments.insecure):
        raise RollcastError(
            f"Anyone who can reach {bind} could use this server, and nothing is encrypted. Bind to "
            "127.0.0.1, or pass --insecure on a network that you trust."
        )
    given = {
        "environment" if arguments.env in presets() else "environment.id": arguments.env,
        "environment.wrappers": arguments.wrapper,
        "environment.max_episode_steps": arguments.max_episode_steps,
        "environment.vectorize": arguments.vectorize,
    }
    kwargs = {f"environment.kwargs.{key}": value for key, value in parse(arguments.kwarg).items()}
    recipe = compose(
        {key: value for key, value in given.items() if value} | kwargs
    ).environment.recipe
    workers = min(arguments.workers or len(usable_cores()), arguments.envs)

    def ready(address: Address) -> None:
        logging.info(
            "Serving %s at %s (--envs %d --workers %d)", recipe.id, address, arguments.envs, workers
        )

    logging.basicConfig(
        stream=sys.stdout, level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%X"
    )
    with suppress(KeyboardInterrupt), deferred_stop(at_once=True):
        serve(recipe, arguments.envs, workers, bind, ready)
    return 0
