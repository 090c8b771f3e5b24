"""Trains on LunarLander while killing a random worker or actor, and checks return and memory."""

import argparse
import random
import sys
import time
from contextlib import suppress
from statistics import median

import psutil
from support.mark_cases import MARKS
from support.runs import finish, mean_test_return, process_tree, summary_of, table_row, training

MAX_GROWTH = 0.03
KILLED_MODULES = "rollcast.envserver.server.worker", "rollcast.actors.actor"


def column_medians(rows: list[tuple[float, ...]]) -> list[float]:
    return [median(column) for column in zip(*rows, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--every", type=float, default=10, help="seconds between kills (10)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    seconds = 60 * arguments.minutes
    rng = random.Random(arguments.seed)
    settings = [
        "environment=lunarlander",
        "environment.group_size=4",
        "environment.max_restarts=100000",
        f"seed={arguments.seed}",
        "layout.actors=2",
        "layout.workers=2",
        "training.steps=null",
        "training.target_return=null",
        f"training.seconds={seconds}",
    ]
    samples = []
    kills = dict.fromkeys(KILLED_MODULES, 0)
    with training(settings) as (process, run):
        while not (run / "progress.csv").exists() and process.poll() is None:
            time.sleep(0.1)
        rank = psutil.Process(process.pid)
        started = time.monotonic()
        for turn in range(1, int(seconds / arguments.every)):
            time.sleep(max(0, started + turn * arguments.every - time.monotonic()))
            with suppress(psutil.Error):
                processes = process_tree(rank.pid)
                total = sum(member.memory_info().rss for member in processes)
                samples.append((total / 1e6, rank.memory_info().rss / 1e6, rank.num_fds()))
                candidates = [
                    (member, module)
                    for member in processes
                    for module in KILLED_MODULES
                    if module in member.cmdline()
                ]
                victim, module = rng.choice(candidates)
                victim.kill()
                kills[module] += 1
        finish(process)
        summary = summary_of(run)
        test_return = mean_test_return(run, 100)

    # The first quarter is left out, since buffers are still reaching their size.
    quarter = len(samples) // 4
    early = column_medians(samples[quarter : 2 * quarter])
    late = column_medians(samples[-quarter:])
    table_row("Measure", "Value")
    table_row("---", "--:")
    table_row("Workers and actors killed", " and ".join(map(str, kills.values())))
    table_row("Restarts counted", summary["restarts"])
    table_row("Steps", f"{summary['steps']:,}")
    table_row(f"Return over 100 test episodes (mark {MARKS['lunarlander']})", f"{test_return:.1f}")
    names = "MB in all processes", "MB in the rank", "Open files in the rank"
    for name, before, after in zip(names, early, late, strict=True):
        table_row(f"{name}, second quarter to last", f"{before:.0f} to {after:.0f}")
    is_flat = all(
        after <= before * (1 + MAX_GROWTH) for before, after in zip(early, late, strict=True)
    )
    if not is_flat or test_return < MARKS["lunarlander"]:
        sys.exit("FAIL")


if __name__ == "__main__":
    main()
