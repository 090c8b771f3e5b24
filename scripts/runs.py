"""Runs Rollcast's own commands, for the measuring scripts beside this file."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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


def summary_of(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_text())


def mean_test_return(run: Path, episodes: int) -> float:
    output_of(*ROLLCAST, "test", str(run), "--episodes", str(episodes))
    return json.loads((run / "test-results.json").read_text())["mean_return"]


def table_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
