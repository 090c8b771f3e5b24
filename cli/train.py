"""`rollcast train` and `learner`."""

import json
from argparse import Namespace
from pathlib import Path

from rollcast.deploy.mpi import launched_ranks
from rollcast.experiments.config.files import expand
from rollcast.experiments.config.overrides import Settings, is_dry_run, parse, sweep
from rollcast.experiments.launch.single_run import as_a_rank, start
from rollcast.experiments.launch.sweep_executor import dry_run, execute
from rollcast.experiments.launch.sweeps import Job, Sweep, check, json_ready, list_jobs
from rollcast.experiments.reports.comparison import compare, find_studies
from rollcast.experiments.reports.tables import as_text
from rollcast.experiments.run_folder import SWEEP, RunFolder
from rollcast.runtime.errors import RollcastError


def run(arguments: Namespace) -> int:
    if launched_ranks():
        return as_a_rank(lambda: _settings(arguments, arguments.overrides))
    if (
        arguments.resume
        and (folder := Path(arguments.resume).expanduser()).joinpath(SWEEP).exists()
    ):
        return _run_sweep(Sweep.open(folder), expand(_typed(arguments, arguments.overrides)))
    words = sweep(arguments.overrides) if arguments.multirun else [arguments.overrides]
    common = set(words[0]).intersection(*words)
    points = [
        (" ".join(w for w in own if w not in common), _settings(arguments, own)) for own in words
    ]
    settings = points[0][1]
    if is_dry_run(settings):
        return dry_run(list_jobs(points))
    if not arguments.multirun and settings.get("num_replicas", 1) == 1:
        return start(settings)
    if arguments.resume:
        raise RollcastError(
            "--resume continues one run, or a sweep as it was. Leave the sweep out."
        )
    return _run_sweep(_sweep_of(list_jobs(points)), {})


def _typed(arguments: Namespace, words: list[str]) -> Settings:
    flags = {key: getattr(arguments, key) for key in ("config_path", "config_dir", "trace")}
    return json.loads(arguments.settings) | {key: x for key, x in flags.items() if x} | parse(words)


def _settings(arguments: Namespace, words: list[str]) -> Settings:
    settings = expand(_typed(arguments, words))
    if arguments.resume is None:
        return settings
    if "run_dir" in settings or arguments.config_path:
        raise RollcastError(
            "--resume continues a run in its own folder. Leave run_dir and --config-path out."
        )
    return settings | {"run_dir": str(RunFolder.find_one(arguments.resume).path), "resume": True}


def _sweep_of(jobs: list[Job]) -> Sweep:
    """If no job could start, that is one mistake, and no folder is made."""
    problems = []
    for job in jobs:
        try:
            config = check(job.settings | {"resume": False})
        except RollcastError as error:
            problems.append(error)
            continue
        if (
            job.settings.get("resume")
            and config.run_dir
            and (folder := Path(config.run_dir).expanduser()).joinpath(SWEEP).exists()
        ):
            return _the_same(Sweep.open(folder), jobs)
        return Sweep.create(jobs, config)
    raise problems[0]


def _the_same(begun: Sweep, jobs: list[Job]) -> Sweep:
    def typed(jobs: list[Job]) -> list[Settings]:
        return [job.settings | {"resume": True} for job in jobs]

    if typed(begun.jobs) != typed(json_ready(jobs)):
        raise RollcastError(
            f"{begun.path} holds a sweep with other settings. Give a new run_dir, or go on with "
            f"that one by --resume {begun.path}."
        )
    return begun


def _run_sweep(jobs: Sweep, overrides: Settings) -> int:
    print(f"The sweep is in {jobs.path}", flush=True)
    status = execute(jobs, overrides)
    print(as_text(compare(find_studies([str(jobs.path)]), "steps", None)))
    if status:
        print(f"To run the unfinished jobs again: rollcast train --resume {jobs.path}")
    return status
