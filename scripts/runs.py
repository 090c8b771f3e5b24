"""Runs Rollcast's own commands, for the measuring scripts beside this file."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def output_of(*command: str) -> str:
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@contextmanager
def trained(overrides: Sequence[str]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        output_of("-m", "rollcast.cli.main", "train", *overrides, f"run_dir={folder}")
        yield Path(folder)


def summary_of(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_text())


def mean_test_return(run: Path, episodes: int) -> float:
    output_of("-m", "rollcast.cli.main", "test", str(run), "--episodes", str(episodes))
    return json.loads((run / "test-results.json").read_text())["mean_return"]


def table_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
