"""Times each feature beside its peer or its floor, or how a run grows. Use an idle machine."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import chdir, suppress
from pathlib import Path
from statistics import median

import psutil
from support.features import FEATURES, Work, trained_pair
from support.runs import (
    finish,
    process_tree,
    seconds_for,
    speed_of,
    summary_of,
    table_row,
    training,
)
from support.workloads import SUPPORT, WORKLOADS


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


def _cpu_seconds() -> float:
    """Return the CPU time of this process and of all its descendants, alive or ended."""
    return sum(sum(member.cpu_times()[:4]) for member in process_tree(os.getpid()))


def _seconds_of(work: Work, clock: Callable[[], float]) -> float:
    started = clock()
    work()
    return clock() - started


def features(names: Sequence[str], sizes: Sequence[int], clock: Callable[[], float]) -> None:
    """Print each side's seconds, and Rollcast's over the peer's. Commands include start-up."""
    trained_pair()  # so that no row pays for cold caches
    table_row(
        "Timed, with what grows in bold",
        "Peer or floor",
        *(f"Seconds at {size}x" for size in sizes),
    )
    table_row("---", "---", *["--:"] * len(sizes))
    for name in names:
        timed, peer, sides = FEATURES[name]
        cells = []
        for size in sizes:
            with sides(size) as both:
                ours, theirs = (_seconds_of(work, clock) for work in both)
            cells.append(f"{ours:.2f} / {theirs:.2f} = **{ours / theirs:.2f}**")
        table_row(timed, peer, *cells)


def main() -> None:
    parts = {part.__name__: part for part in (help_command, growth, pixels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"rows, of {', '.join(FEATURES)} (all)")
    parser.add_argument("--size", type=int, choices=(1, 10), help="(both)")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, for a busy machine")
    parser.add_argument("--keep", type=Path, help="a folder to work in, whose runs are reused")
    parser.add_argument("--only", choices=parts, help="measure this, in place of the features")
    options = parser.parse_args()
    if unknown := set(options.names) - set(FEATURES):
        parser.error(f"there is no row {', '.join(unknown)}")
    if options.only:
        table_row("Measure", "Value")
        table_row("---", "--:")
        return parts[options.only]()
    os.environ.pop("OPENBLAS_CORETYPE", None)
    paths = str(SUPPORT.parent), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with tempfile.TemporaryDirectory() as folder, chdir(options.keep or folder):
        sizes = [options.size] if options.size else [1, 10]
        clock = _cpu_seconds if options.cpu else time.perf_counter
        return features(options.names or list(FEATURES), sizes, clock)


if __name__ == "__main__":
    main()
