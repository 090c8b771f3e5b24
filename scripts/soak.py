"""Trains on LunarLander while killing a random worker or actor, and checks return and memory."""

import argparse
import random
import sys
import time
from contextlib import suppress
from statistics import median

import psutil
from marks import MARKS
from support.runs import finish, mean_test_return, summary_of, table_row, training

MOST_GROWTH = 0.03
VICTIMS = "rollcast.envserver.server.worker", "rollcast.actors.actor"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--every", type=float, default=10, help="seconds between kills (10)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    seconds = 60 * arguments.minutes
    rng = random.Random(arguments.seed)
    settings = [
        *(
            "environment=lunarlander",
            f"seed={arguments.seed}",
            "layout.actors=2",
            "layout.workers=2",
        ),
        *("training.steps=null", "training.target_return=null", f"training.seconds={seconds}"),
        *("environment.group_size=4", "environment.max_restarts=100000"),
    ]
    samples = []
    kills = dict.fromkeys(VICTIMS, 0)
    with training(settings) as (process, run):
        while not (run / "progress.csv").exists() and process.poll() is None:
            time.sleep(0.1)
        rank = psutil.Process(process.pid)
        started = time.monotonic()
        for turn in range(1, int(seconds / arguments.every)):
            time.sleep(max(0, started + turn * arguments.every - time.monotonic()))
            with suppress(psutil.Error):
                family = [rank, *rank.children(recursive=True)]
                total = sum(member.memory_info().rss for member in family)
                samples.append((total / 1e6, rank.memory_info().rss / 1e6, rank.num_fds()))
                exposed = [(p, kind) for p in family for kind in VICTIMS if kind in p.cmdline()]
                victim, kind = rng.choice(exposed)
                victim.kill()
                kills[kind] += 1
        finish(process)
        summary = summary_of(run)
        tested = mean_test_return(run, 100)

    # The first quarter is left out, since buffers are still reaching their size.
    quarter = len(samples) // 4
    early, late = (
        list(map(median, zip(*part, strict=True)))
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    table_row("Measure", "Value")
    table_row("---", "--:")
    table_row("Workers and actors killed", " and ".join(map(str, kills.values())))
    table_row("Restarts counted", summary["restarts"])
    table_row("Steps", f"{summary['steps']:,}")
    table_row(f"Return over 100 test episodes (mark {MARKS['lunarlander']})", f"{tested:.1f}")
    names = "MB in all processes", "MB in the rank", "Open files in the rank"
    for name, before, after in zip(names, early, late, strict=True):
        table_row(f"{name}, second quarter to last", f"{before:.0f} to {after:.0f}")
    flat = all(b <= a * (1 + MOST_GROWTH) for a, b in zip(early, late, strict=True))
    if not flat or tested < MARKS["lunarlander"]:
        sys.exit("FAIL")


if __name__ == "__main__":
    main()
