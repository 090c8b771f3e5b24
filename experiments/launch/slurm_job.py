"""Makes a run's folder, and submits a Slurm job that starts or resumes the run there."""

import json
import sys

from rollcast.deploy import slurm
from rollcast.experiments.config.conflicts import check_divides
from rollcast.experiments.config.overrides import Settings, escaped
from rollcast.experiments.config.schema import Config
from rollcast.experiments.monitoring.summaries import watch_command
from rollcast.experiments.run_folder import SLURM_JOB, RunFolder
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.files import read_json
from rollcast.runtime.run_files import CONFIG, SUMMARY


def submit_run(config: Config, settings: Settings, module: str) -> int:
    """Submit a job whose ranks each run `python -m module SETTINGS`. Return the exit status."""
    executor = config.executor
    ranks = config.layout.ranks or executor.nodes
    per_node = slurm.ranks_per_node(executor, ranks)
    check_divides(config, ranks)
    folder = RunFolder.create(config)
    resume = True if config.resume is True else "auto"
    settings = settings | {"run_dir": escaped(str(folder.path.absolute())), "resume": resume}
    command = [sys.executable, "-P", "-u", "-m", module, json.dumps(settings, default=str)]
    folder.record_failure(None)
    is_new = not folder.exists
    if is_new:
        folder.write_config(config)
    try:
        job = slurm.submit(executor, per_node, folder.path.absolute() / "slurm", command)
    except RollcastError:
        if is_new:  # the same command must work once it is put right
            (folder.path / CONFIG).unlink()
        raise
    folder.write_result(SLURM_JOB, {"id": job})
    summary = folder.path / SUMMARY
    before = summary.stat().st_mtime_ns if summary.exists() else 0
    print(f"Submitted job {job}\nrun folder   {folder.path}", flush=True)
    print(f"watch        {watch_command(folder.path)}", flush=True)
    if not executor.block:
        return 0
    slurm.wait_for_job(job)
    reason = (read_json(summary) or {}).get("stop_reason", "error")
    if reason not in ("error", "interrupted") and summary.stat().st_mtime_ns != before:
        print(f"Job {job} has finished: {reason}")
        return 0
    raise RollcastError(f"Job {job} ended before the run did. See {folder.path / 'slurm'}.")
