"""Times Rollcast and Stable-Baselines3 in turn on the same work. Use an otherwise idle machine."""

import argparse
import subprocess
import sys
from itertools import product, zip_longest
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


def time_peer(name: str, *settings: str) -> Timing:
    command = sys.executable, str(Path(__file__).with_name("peer.py")), name, *settings
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        megabytes = peak_megabytes(process)
        return Timing(float(process.stdout.read().split()[-1]), megabytes)


def best_peer_settings(name: str) -> tuple[str, str]:
    """Try each thread count, and a process per environment where a step costs enough for it."""
    work = WORKLOADS[name]
    cores = len(usable_cores())
    threads = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    vectors = ["dummy", "subprocess"] if work.has_pixels else ["dummy"]
    rounds = str(max(2, work.rounds // 3))
    return max(product(map(str, threads), vectors), key=lambda s: time_peer(name, *s, rounds))


def time_rollcast(name: str, layout: list[str]) -> Timing:
    with training([*WORKLOADS[name].settings, *layout]) as (process, run):
        megabytes = peak_megabytes(process)
        return Timing(summary_of(run)["steps_per_second"], megabytes)


def floor_of(name: str) -> float:
    """Return the speed if its parts, each timed on one thread, filled every core with no wire."""
    work = WORKLOADS[name]
    one = "ranks=1", "threads=1", "envs=inline", "inference=cpu", "learning=cpu", "replay=cpu"
    whole = f"environment.group_size={work.envs}"
    parts = composed([*work.settings, whole, *(f"layout.{key}" for key in one)])["primitives"]
    each_step = "env step", "inference"
    ms = sum(part["ms"] * (work.unroll if part["primitive"] in each_step else 1) for part in parts)
    return 1000 * work.envs * work.unroll * len(usable_cores()) / ms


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
        settings = best_peer_settings(name)
        turns = []
        for turn in range(arguments.pairs):
            layouts = list(LAYOUTS.values())[: 1 if turn and arguments.quick else None]
            turns.append([time_peer(name, *settings), *(time_rollcast(name, x) for x in layouts)])
            print(name, *settings, *(f"{t.speed:.0f}" for t in turns[-1]), file=sys.stderr)
        sides = [list(filter(None, side)) for side in zip_longest(*turns)]
        peers, *ours = ([timing.speed for timing in side] for side in sides)
        ours.append([floor_of(name)] * len(peers))
        cells = [f"{median(s):,.0f} ({median(map(truediv, s, peers)):.2f}x)" for s in ours]
        peaks = (f"{max(timing.megabytes for timing in side):,.0f}" for side in sides[:2])
        table_row(f"`{name}`", f"{median(peers):,.0f}", *cells, " / ".join(peaks))


if __name__ == "__main__":
    main()
