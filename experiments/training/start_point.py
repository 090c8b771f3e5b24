"""Where a run begins: its folder, and any checkpoint to resume or to take weights from."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from rollcast.deploy.rank_restarts import note_run
from rollcast.deploy.rank_watcher import RankWatcher
from rollcast.experiments.config.schema import Config
from rollcast.experiments.run_folder import RunFolder
from rollcast.learner.checkpoints import Checkpoint, list_checkpoints
from rollcast.learner.collective import CollectiveError, World, on_all_ranks, on_rank_zero
from rollcast.learner.counters import RunCounters
from rollcast.runtime.run_files import FAILURE

FOLDER_VARIABLE = "ROLLCAST_RUN_FOLDER"
"""Names the run's folder, if the process that launched the ranks has made it."""


class StartPoint(NamedTuple):
    """The counters to start from, and a checkpoint to resume, one to take weights from, or none."""

    counters: RunCounters
    resumed: Checkpoint | None = None
    init_from: Checkpoint | None = None


def open_run_folder(config: Config, world: World, stack: ExitStack) -> RunFolder:
    """Have rank 0 create the folder, and lock it until `stack` closes."""
    made = os.environ.pop(FOLDER_VARIABLE, None)
    path = on_rank_zero(world, lambda: made or str(RunFolder.create(config).path))
    folder = RunFolder(Path(path))
    if world.rank == 0 and config.run_dir is None:
        stack.callback(folder.discard_if_blank)
    on_rank_zero(world, lambda: stack.enter_context(folder.locked()))
    on_rank_zero(world, lambda: folder.record_failure(None))
    if config.executor.type == "local":
        note_run(folder.path, config.environment.max_restarts)
    if watcher := RankWatcher.current:
        watcher.also_report_in(folder.path / FAILURE)
    return folder


def find_start_point(config: Config, folder: RunFolder, world: World) -> StartPoint:
    """Open the checkpoint to start from, if any, and check that every rank sees the same one."""
    start = on_all_ranks(world, lambda: _read_start_point(config, folder))
    if len(set(world.gather_objects(start.resumed and start.counters.steps))) > 1:
        raise CollectiveError(
            f"The ranks see different checkpoints in {folder.path}. Use a shared run_dir."
        )
    return start


def _read_start_point(config: Config, folder: RunFolder) -> StartPoint:
    if list_checkpoints(folder.checkpoints):
        resumed = folder.last_checkpoint()
        resumed.verify()
        return StartPoint(resumed.counters, resumed=resumed)
    if config.init_from:
        source = RunFolder.find_one(config.init_from).last_checkpoint()
        source.verify()
        return StartPoint(RunCounters(), init_from=source)
    return StartPoint(RunCounters())
