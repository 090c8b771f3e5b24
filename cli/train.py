"""The `rollcast train` and `learner` commands: one run, or a sweep of them."""

import json
from argparse import Namespace
from pathlib import Path

from rollcast.deploy.launched import launched_ranks
from rollcast.experiments.config.files import expand_files, with_file_flags
from rollcast.experiments.config.overrides import Settings, escaped, is_dry_run, parse, sweep_points
from rollcast.experiments.config.resolve import resolve, seed_and_replicas
from rollcast.experiments.launch.jobs import dry_run, list_jobs, resolve_and_check
from rollcast.experiments.launch.single_run import run_as_rank, start
from rollcast.experiments.launch.sweep_executor import run_sweep
from rollcast.experiments.reports.comparison import compare
from rollcast.experiments.reports.studies import find_studies
from rollcast.experiments.reports.tables import as_text
from rollcast.experiments.run_folder import SWEEP, RunFolder
from rollcast.experiments.sweep_folder import Job, Sweep
from rollcast.runtime.errors import RollcastError


def run(arguments: Namespace) -> int:
    if launched_ranks():
        return run_as_rank(lambda: _run_settings(arguments, arguments.overrides))
    if sweep := _sweep_at(arguments.resume):
        return _run_and_report(sweep, _read_settings(arguments, arguments.overrides))
    variants = sweep_points(arguments.overrides) if arguments.multirun else [arguments.overrides]
    common = set(variants[0]).intersection(*variants)
    points = [
        (" ".join(word for word in words if word not in common), _run_settings(arguments, words))
        for words in variants
    ]
    settings = points[0][1]
    is_sweep = arguments.multirun or not _is_one_run(settings)
    if is_dry_run(settings):
        if is_sweep and settings.get("run_dir") and not settings.get("resume"):
            Sweep.check_unused(Path(str(settings["run_dir"])).expanduser())
        return dry_run(list_jobs(points))
    if not is_sweep:
        return start(resolve(settings), settings)
    if arguments.resume:
        raise RollcastError(
            "--resume continues one run, or a sweep as it was. Leave the sweep out."
        )
    return _run_and_report(_open_or_create_sweep(list_jobs(points)), {})


def _read_settings(arguments: Namespace, overrides: list[str]) -> Settings:
    typed = with_file_flags(
        arguments, ({"trace": True} if arguments.trace else {}) | parse(overrides)
    )
    from_launcher = json.loads(arguments.settings)  # it has already read their files
    return from_launcher | expand_files(typed)


def _run_settings(arguments: Namespace, overrides: list[str]) -> Settings:
    """Return one run's settings, with `--resume` as the keys that it stands for."""
    settings = _read_settings(arguments, overrides)
    if folder := getattr(arguments, "restart_in", None):
        return settings | {"run_dir": escaped(str(folder)), "resume": "auto"}
    if arguments.resume is None:
        return settings
    if "run_dir" in settings or arguments.config_path:
        raise RollcastError(
            "--resume continues a run in its own folder. Leave run_dir and --config-path out."
        )
    return settings | {
        "run_dir": escaped(str(RunFolder.find_one(arguments.resume).path)),
        "resume": True,
    }


def _is_one_run(settings: Settings) -> bool:
    return "num_replicas" not in settings or seed_and_replicas(settings)[1] == 1


def _sweep_at(folder: str | None) -> Sweep | None:
    if folder and ((path := Path(folder).expanduser()) / SWEEP).exists():
        return Sweep.open(path)
    return None


def _open_or_create_sweep(jobs: list[Job]) -> Sweep:
    """Return the jobs' sweep. If no job could start, raise the first error and make no folder."""
    errors = []
    for job in jobs:
        try:
            config = resolve_and_check(job.settings | {"resume": False})
        except RollcastError as error:
            errors.append(error)
            continue
        if job.settings.get("resume") and (begun := _sweep_at(config.run_dir)):
            _check_same_jobs(begun, jobs)
            return begun
        return Sweep.create(jobs, config)
    raise errors[0]


def _check_same_jobs(begun: Sweep, jobs: list[Job]) -> None:
    def settings_of(jobs: list[Job]) -> list[Settings]:
        return [job.as_stored().settings | {"resume": True} for job in jobs]

    if settings_of(begun.jobs) != settings_of(jobs):
        raise RollcastError(
            f"{begun.path} holds a sweep with other settings. Give a new run_dir, or go on with "
            f"that one by --resume {begun.path}."
        )


def _run_and_report(sweep: Sweep, overrides: Settings) -> int:
    print(f"The sweep is in {sweep.path}", flush=True)
    status = run_sweep(sweep, overrides)
    print(as_text(compare(find_studies([str(sweep.path)]), "steps", None)))
    if status:
        print(f"To run the unfinished jobs again: rollcast train --resume {sweep.path}")
    return status
