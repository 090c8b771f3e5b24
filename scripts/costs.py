"""Measures `--help`, and how time and memory grow with a run. Use an idle machine."""

import argparse
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
from support.runs import (
    finish,
    process_tree,
    seconds_for,
    speed_of,
    summary_of,
    table_row,
    training,
)
from support.workloads import WORKLOADS


def help_command() -> None:
    command = str(Path(sys.executable).with_name("rollcast")), "--help"
    table_row("Seconds for `--help`", f"{median(seconds_for(*command) for _ in range(9)):.2f}")


def _measure_run(settings: Sequence[str]) -> tuple[float, float, float]:
    """Return the microseconds per step, the peak MB in all processes, and that in one worker."""
    peak_total = 0
    peak_worker = 0
    with training(settings) as (process, run):
        while process.poll() is None:
            with suppress(psutil.Error):
                total = 0
                for member in process_tree(process.pid):
                    size = member.memory_info().rss
                    total += size
                    if "rollcast.envserver.server.worker" in member.cmdline():
                        peak_worker = max(peak_worker, size)
                peak_total = max(peak_total, total)
            time.sleep(0.25)
        finish(process)
        return 1e6 / summary_of(run)["steps_per_second"], peak_total / 1e6, peak_worker / 1e6


def growth() -> None:
    """Measure time and memory served, with ten times the environments and ten times the steps."""
    work = WORKLOADS["cartpole-ppo"]
    wide = work._replace(envs=10 * work.envs, updates=10 * work.updates)
    for title, settings in {
        "`cartpole-ppo`, 100 rounds": work.for_rounds(100),
        "Ten times the environments": wide.for_rounds(20),
        "Ten times the steps": work.for_rounds(1000),
    }.items():
        figures = "{:.1f} µs a step, {:.0f} MB in all, {:.0f} MB in a worker"
        table_row(title, figures.format(*_measure_run([*settings, "layout.envs=server"])))


def pixels() -> None:
    """Measure Tetris against its number of environments, and Pong against its ranks."""
    for envs in (1, 2, 4, 6, 8):
        work = WORKLOADS["tetris-ppo"]._replace(envs=envs, minibatch=32 * envs)
        speed = speed_of(work.for_rounds(4))
        table_row(f"Tetris steps a second, {envs} environments", f"{speed:,.0f}")
    for ranks in (1, 2):
        speed = speed_of([*WORKLOADS["pong-ppo"].for_rounds(9), f"layout.ranks={ranks}"])
        table_row(f"Pong steps a second, {ranks} ranks", f"{speed:,.0f}")


def main() -> None:
    parts = {part.__name__: part for part in (help_command, growth, pixels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    table_row("Measure", "Value")
    table_row("---", "--:")
    for part in [parts[only]] if only else parts.values():
        part()


if __name__ == "__main__":
    main()
