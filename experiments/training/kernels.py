"""Loads the CPU's kernels, which is the slowest step of a rank's start-up."""

import atexit
import gc
from contextlib import nullcontext

from rollcast.accel.devices import load_backend
from rollcast.experiments.config.schema import Config
from rollcast.learner.collective import World, on_rank_zero
from rollcast.runtime.ownership import owns_process, without_gc_of_imports


def load_kernels(config: Config, world: World) -> None:
    """Load the kernels on every rank. Rank 0 goes first, in case they must be compiled."""
    has_users_code = (
        ":" in config.agent.name
        or getattr(config.agent, "network", None)
        or config.callbacks
        or config.executor.type == "debug"
    )
    may_freeze = owns_process() and not has_users_code
    if may_freeze:  # or the exit would wait for a scan of all that Numba loads later
        atexit.register(gc.freeze)
    with without_gc_of_imports() if may_freeze else nullcontext():
        on_rank_zero(world, lambda: load_backend() and None)
        load_backend()
