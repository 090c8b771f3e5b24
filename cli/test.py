"""The `rollcast test` command: evaluates runs' checkpoints."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollcast.experiments.config.files import expand_files
from rollcast.experiments.config.overrides import parse
from rollcast.experiments.evaluation.evaluator import evaluate, record_dataset, record_video
from rollcast.experiments.evaluation.matches import check_opponent, play_against
from rollcast.experiments.monitoring.display import EvaluationProgress
from rollcast.experiments.monitoring.summaries import summarize_match, summarize_test
from rollcast.experiments.run_folder import RunFolder
from rollcast.proto.text import printable, printable_lines
from rollcast.runtime.errors import RollcastError, explain
from rollcast.runtime.ownership import library_call
from rollcast.runtime.run_files import RESULTS


def run(arguments: Namespace) -> int:
    overrides = [word for word in arguments.words if "=" in word and not Path(word).is_dir()]
    folders = [word for word in arguments.words if word not in overrides] or ["runs"]
    runs = list(dict.fromkeys(run for folder in folders for run in RunFolder.find(folder)))
    for flag, given in {
        "--video films": arguments.video,
        "--record takes": arguments.record,
    }.items():
        if given and len(runs) > 1:
            raise RollcastError(f"{flag} one run, and these are {len(runs)}. Give one's folder.")
    check_opponent(arguments.against, arguments.against_checkpoint)
    flags = {
        "testing.episodes": arguments.episodes,
        "testing.stochastic": arguments.stochastic,
        "config_dir": arguments.config_dir,
    }
    search = {} if arguments.search is None else {"testing.search": arguments.search}
    settings = expand_files(parse(overrides) | {key: x for key, x in flags.items() if x} | search)
    if arguments.against:
        if arguments.video or arguments.record:
            raise RollcastError("--against only counts games. Give --video or --record by itself.")
        opponent = arguments.against, arguments.against_checkpoint
        for folder in runs:
            with _own_imports():
                match = play_against(
                    folder, settings, arguments.checkpoint, *opponent, EvaluationProgress()
                )
            heading = f"{printable(str(folder.path))}\n" if len(runs) > 1 else ""
            print(heading + summarize_match(match))
        return 0
    if arguments.video:
        played = record_video(runs[0], settings, arguments.checkpoint, arguments.video)
        print(printable(f"Filmed an episode of return {played.total:,.1f} in {arguments.video}"))
    if arguments.record:
        into = Path(arguments.record).expanduser()
        episodes = record_dataset(
            runs[0], settings, arguments.checkpoint, into, EvaluationProgress()
        )
        steps = sum(episode.length for episode in episodes)
        print(printable(f"Recorded {len(episodes):,} episodes, of {steps:,} steps, in {into}"))
    failed = False
    for folder in runs:
        try:
            with _own_imports():
                results, kept = evaluate(
                    folder, settings, arguments.checkpoint, arguments.no_cache, EvaluationProgress()
                )
        except Exception as error:
            if len(runs) == 1:
                raise
            print(printable_lines(f"error: {folder.path}: {explain(error)}"), file=sys.stderr)
            failed = True
            continue
        if arguments.episodes and "tasks" in results:
            print("Each task is played instead of --episodes. See testing.max_tasks.")
        print(summarize_test(results, each_task=len(runs) == 1))
        path = printable(str(folder.path / RESULTS))
        print(f"The results {'were already' if kept else 'are'} in {path}")
    return int(failed)


@contextmanager
def _own_imports() -> Iterator[None]:
    """Undo a run's imports afterwards, so that they cannot shadow the next run's modules."""
    folders = list(sys.path)
    try:
        with library_call():
            yield
    finally:
        sys.path[:] = folders
