"""Runs Rollcast's own commands, for the measuring scripts beside this file."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

_SAMPLED_EVERY_S = 1.0
ROLLCAST = sys.executable, "-m", "rollcast.cli.main"


def output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@contextmanager
def training(overrides: Sequence[str]) -> Iterator[tuple[subprocess.Popen, Path]]:
    """Start a run. Its folder is under the working one, which a cluster's nodes share."""
    with (
        tempfile.TemporaryDirectory(prefix=".measuring-", dir=".") as folder,
        subprocess.Popen(
            [*ROLLCAST, "train", *overrides, f"run_dir={folder}"], stdout=subprocess.DEVNULL
        ) as process,
    ):
        try:
            yield process, Path(folder)
        finally:
            process.terminate()


@contextmanager
def trained(overrides: Sequence[str]) -> Iterator[Path]:
    with training(overrides) as (process, run):
        finish(process)
        yield run


def finish(process: subprocess.Popen) -> None:
    if process.wait():
        sys.exit(f"This failed: {process.args}")


def peak_megabytes(process: subprocess.Popen) -> float:
    """Wait for it to end. Memory that its processes share is counted once."""
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SAMPLED_EVERY_S)
    finish(process)
    return peak / 1e6


def speed_of(overrides: Sequence[str]) -> float:
    with trained(overrides) as run:
        return summary_of(run)["steps_per_second"]


def composed(overrides: Sequence[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        out = f"--out={folder}/mapping.json"
        return json.loads(output_of(*ROLLCAST, "compose", *overrides, "--json", out))


def summary_of(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_text())


def mean_test_return(run: Path, episodes: int) -> float:
    output_of(*ROLLCAST, "test", str(run), "--episodes", str(episodes))
    return json.loads((run / "test-results.json").read_text())["mean_return"]


def table_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
