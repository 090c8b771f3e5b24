"""Times Rollcast and Stable-Baselines3 in turn on the same work. Use an otherwise idle machine."""

import argparse
import sys
from itertools import product
from operator import truediv
from pathlib import Path
from statistics import median

from runs import output_of, summary_of, table_row, trained
from workloads import WORKLOADS

from rollcast.runtime.machine import usable_cores

LAYOUTS = {"Rollcast": [], "`lag=0`": ["layout.lag=0"], "`envs=inline`": ["layout.envs=inline"]}


def time_peer(name: str, *settings: str) -> float:
    peer = str(Path(__file__).with_name("peer.py"))
    return float(output_of(sys.executable, peer, name, *settings).split()[-1])


def best_peer_settings(name: str) -> tuple[str, str]:
    """Try each thread count, and a process per environment where a step costs enough for it."""
    work, cores = WORKLOADS[name], len(usable_cores())
    threads = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    vectors = ["dummy", "subprocess"] if work.preset == "pong" else ["dummy"]
    rounds = str(max(3, work.rounds // 3))
    return max(product(map(str, threads), vectors), key=lambda s: time_peer(name, *s, rounds))


def time_rollcast(name: str, layout: list[str]) -> float:
    with trained([*WORKLOADS[name].settings, *layout]) as run:
        return summary_of(run)["steps_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"all of {', '.join(WORKLOADS)} by default")
    parser.add_argument("--pairs", type=int, default=3, help="turns that each side takes (3)")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")

    table_row("Workload", "Stable-Baselines3", *LAYOUTS)
    table_row("---", *["--:"] * (1 + len(LAYOUTS)))
    for name in arguments.workloads or WORKLOADS:
        settings, turns = best_peer_settings(name), []
        for _ in range(arguments.pairs):
            peer = time_peer(name, *settings)
            turns.append([peer, *(time_rollcast(name, layout) for layout in LAYOUTS.values())])
            print(name, *settings, *(f"{speed:.0f}" for speed in turns[-1]), file=sys.stderr)
        peers, *ours = zip(*turns, strict=True)
        cells = [f"{median(s):,.0f} ({median(map(truediv, s, peers)):.2f}x)" for s in ours]
        table_row(f"`{name}`", f"{median(peers):,.0f}", *cells)


if __name__ == "__main__":
    main()
