"""Times Rollcast and Stable-Baselines3 in turn on the same work. Use an otherwise idle machine."""

import argparse
import subprocess
import sys
from itertools import product
from operator import truediv
from pathlib import Path
from statistics import median
from typing import NamedTuple

from support.runs import composed, peak_megabytes, summary_of, table_row, training
from workloads import WORKLOADS

from rollcast.runtime.machine import usable_cores

LAYOUTS = {"Rollcast": [], "`lag=0`": ["layout.lag=0"], "`envs=inline`": ["layout.envs=inline"]}


class Timing(NamedTuple):
    speed: float
    megabytes: float


def time_sb3(name: str, *settings: str) -> Timing:
    command = sys.executable, str(Path(__file__).with_name("sb3_baseline.py")), name, *settings
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        megabytes = peak_megabytes(process)
        return Timing(float(process.stdout.read().split()[-1]), megabytes)


def best_sb3_settings(name: str) -> tuple[str, str]:
    """Return the thread count and the kind of vector environment that win a short trial."""
    work = WORKLOADS[name]
    cores = len(usable_cores())
    threads = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    # A process for each environment pays only where a step is costly.
    vectors = ["dummy", "subprocess"] if work.has_pixels else ["dummy"]
    rounds = str(max(2, work.rounds // 3))
    choices = product(map(str, threads), vectors)
    return max(choices, key=lambda choice: time_sb3(name, *choice, rounds))


def time_rollcast(name: str, layout: list[str]) -> Timing:
    with training([*WORKLOADS[name].settings, *layout]) as (process, run):
        megabytes = peak_megabytes(process)
        return Timing(summary_of(run)["steps_per_second"], megabytes)


def ideal_speed(name: str) -> float:
    """Return the "Floor" column: the speed if the parts filled every core, with no messages."""
    work = WORKLOADS[name]
    layout = "ranks=1", "threads=1", "envs=inline", "inference=cpu", "learning=cpu", "replay=cpu"
    one_group = f"environment.group_size={work.envs}"
    result = composed([*work.settings, one_group, *(f"layout.{key}" for key in layout)])
    round_ms = 0.0
    for part in result["primitives"]:
        calls = work.unroll if part["primitive"] in ("env step", "inference") else 1
        round_ms += calls * part["ms"]
    return 1000 * work.envs * work.unroll * len(usable_cores()) / round_ms


def print_comparison(name: str, turns: int, quick: bool) -> None:
    """Time both sides in turn, and print the workload's row of the table."""
    sb3_settings = best_sb3_settings(name)
    sb3 = []
    by_layout: dict[str, list[Timing]] = {title: [] for title in LAYOUTS}
    for turn in range(turns):
        sb3.append(time_sb3(name, *sb3_settings))
        titles = ["Rollcast"] if quick and turn > 0 else list(LAYOUTS)
        for title in titles:
            by_layout[title].append(time_rollcast(name, LAYOUTS[title]))
        latest = [sb3[-1], *(by_layout[title][-1] for title in titles)]
        print(name, *sb3_settings, *(f"{timing.speed:.0f}" for timing in latest), file=sys.stderr)

    sb3_speeds = [timing.speed for timing in sb3]
    columns = [[timing.speed for timing in timings] for timings in by_layout.values()]
    columns.append([ideal_speed(name)] * turns)
    cells = [
        f"{median(speeds):,.0f} ({median(map(truediv, speeds, sb3_speeds)):.2f}x)"
        for speeds in columns
    ]
    sb3_mb = max(timing.megabytes for timing in sb3)
    rollcast_mb = max(timing.megabytes for timing in by_layout["Rollcast"])
    memory = f"{sb3_mb:,.0f} / {rollcast_mb:,.0f}"
    table_row(f"`{name}`", f"{median(sb3_speeds):,.0f}", *cells, memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"all of {', '.join(WORKLOADS)} by default")
    parser.add_argument("--pairs", type=int, default=3, help="turns that each side takes (3)")
    parser.add_argument("--quick", action="store_true", help="the other layouts take one turn")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")

    table_row("Workload", "Stable-Baselines3", *LAYOUTS, "Floor", "Peak MB, peer / Rollcast")
    table_row("---", *["--:"] * (3 + len(LAYOUTS)))
    for name in arguments.workloads or WORKLOADS:
        print_comparison(name, arguments.pairs, arguments.quick)


if __name__ == "__main__":
    main()
