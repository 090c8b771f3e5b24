"""Runs Rollcast's own commands, for the measuring scripts in the folder above."""

import io
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

SAMPLE_EVERY_S = 1.0
WAITING_ENV = f"environment.id={Path(__file__).with_name('waiting_env.py')}:Waiting"
ROLLCAST = sys.executable, "-m", "rollcast.cli.main"
_HERE = "executor=debug"


class Timing(NamedTuple):
    """One turn of a trainer: how it did, and what work it did."""

    speed: float
    megabytes: float
    updates_per_step: float
    parameters: int


def output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def seconds_for(*command: str) -> float:
    started = time.perf_counter()
    output_of(*command)
    return time.perf_counter() - started


@contextmanager
def training(
    overrides: Sequence[str], python: str = sys.executable
) -> Iterator[tuple[subprocess.Popen, Path]]:
    """Start a run in a temporary folder. That is in the working one, which cluster nodes share."""
    with (
        tempfile.TemporaryDirectory(prefix=".measuring-", dir=".") as folder,
        subprocess.Popen(
            [python, *ROLLCAST[1:], "train", *overrides, f"run_dir={folder}"],
            stdout=subprocess.DEVNULL,
        ) as process,
    ):
        try:
            yield process, Path(folder)
        finally:
            process.terminate()


@contextmanager
def trained(overrides: Sequence[str], keep: Path | None = None) -> Iterator[Path]:
    """Train to the end, and give the run's folder.

    That is a temporary one, or `keep`, where a run that was interrupted goes on. With
    `executor=debug` it trains in this process, which saves each later run its start-up.
    """
    if keep:
        has_summary = (keep / "summary.json").exists()
        if not has_summary or summary_of(keep)["stop_reason"] in ("interrupted", "error"):
            _train(*overrides, f"run_dir='{keep}'", "resume=auto")
        yield keep
    elif _HERE in overrides:
        with tempfile.TemporaryDirectory() as folder:
            _train(*overrides, f"run_dir='{folder}'")
            yield Path(folder)
    else:
        with training(overrides) as (process, run):
            finish(process)
            yield run


def _train(*overrides: str) -> None:
    if _HERE not in overrides:
        output_of(*ROLLCAST, "train", *overrides)
        return
    from rollcast.experiments import train  # it is slow to load

    with redirect_stdout(io.StringIO()):
        train(*overrides)


@contextmanager
def served(*words: str) -> Iterator[Any]:
    """Start `envserver` with these arguments, and give a `RemoteVectorEnv` of it."""
    from rollcast.envserver import RemoteVectorEnv  # it is slow to load

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*ROLLCAST, "envserver", *words], **pipes) as server:
        try:
            matches = (re.search(r"Serving \S+ at (\S+) ", line) for line in server.stdout)
            address = next(filter(None, matches))[1]
            with closing(RemoteVectorEnv(address)) as env:
                yield env
        finally:
            server.terminate()


def finish(process: subprocess.Popen) -> None:
    """Wait for a process, and exit if it failed."""
    if process.wait():
        sys.exit(f"This failed: {process.args}")


def process_tree(pid: int) -> list[psutil.Process]:
    """Return a process, and then all its descendants."""
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def megabytes_of(pid: int) -> float:
    """Return the memory of a process's tree, or 0 if it is changing. Shared pages count once."""
    with suppress(psutil.Error):
        return sum(member.memory_full_info().pss for member in process_tree(pid)) / 1e6
    return 0.0


def speed_of(overrides: Sequence[str]) -> float:
    with trained(overrides) as run:
        return summary_of(run)["steps_per_second"]


def composed(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the result of `rollcast compose --json`."""
    with tempfile.TemporaryDirectory() as folder:
        out = f"--out={folder}/mapping.json"
        return json.loads(output_of(*ROLLCAST, "compose", *overrides, "--json", out))


def summary_of(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_text())


def mean_test_return(run: Path, episodes: int) -> float:
    output_of(*ROLLCAST, "test", str(run), "--episodes", str(episodes))
    return json.loads((run / "test-results.json").read_text())["mean_return"]


def table_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
