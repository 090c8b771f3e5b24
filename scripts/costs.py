"""What a user waits for, and how costs grow with a run. Use an otherwise idle machine."""

import argparse
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
from support.runs import finish, output_of, speed_of, summary_of, table_row, trained, training
from workloads import WORKLOADS


def seconds_for(*command: str) -> float:
    started = time.perf_counter()
    output_of(*command)
    return time.perf_counter() - started


def solving() -> None:
    zoo = sys.executable, str(Path(__file__).parent / "support/zoo.py")
    threads = min("12", key=lambda n: seconds_for(*zoo, "0", n))
    peers = []
    ours = []
    for seed in range(5):
        peers.append(seconds_for(*zoo, str(seed), threads))
        started = time.perf_counter()
        with trained([f"seed={seed}"]) as run:
            solved = summary_of(run)["stop_reason"] == "target_return"
            ours.append(time.perf_counter() - started if solved else float("inf"))
    both = f"{median(ours):.1f} against {median(peers):.1f} ({median(ours) / median(peers):.2f})"
    table_row("Seconds to 475 on CartPole, against Stable-Baselines3", both)
    command = str(Path(sys.executable).with_name("rollcast")), "--help"
    table_row("Seconds for `--help`", f"{median(seconds_for(*command) for _ in range(9)):.2f}")


def _watched(settings: Sequence[str]) -> tuple[float, float, float]:
    """Return a step's microseconds, and the most MB in all processes and in one worker."""
    total = worker = 0
    with training(settings) as (process, run):
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
                sizes = {member: member.memory_info().rss for member in family}
                own = [
                    n for p, n in sizes.items() if "rollcast.envserver.server.worker" in p.cmdline()
                ]
                total = max(total, sum(sizes.values()))
                worker = max([worker, *own])
            time.sleep(0.25)
        finish(process)
        return 1e6 / summary_of(run)["steps_per_second"], total / 1e6, worker / 1e6


def growth() -> None:
    work = WORKLOADS["cartpole-ppo"]._replace(rounds=100)
    for title, sized in {
        "`cartpole-ppo`": work,
        "Ten times the environments": work._replace(envs=640, rounds=20),
        "Ten times the steps": work._replace(rounds=1000),
    }.items():
        figures = "{:.1f} µs a step, {:.0f} MB in all, {:.0f} MB in a worker"
        table_row(title, figures.format(*_watched(sized.settings)))


def pixels() -> None:
    for envs in (1, 2, 4, 6, 8):
        work = WORKLOADS["tetris-ppo"]._replace(envs=envs, minibatch=32 * envs, rounds=4)
        table_row(f"Tetris steps a second, {envs} environments", f"{speed_of(work.settings):,.0f}")
    for ranks in (1, 2):
        speed = speed_of([*WORKLOADS["pong-ppo"].settings, f"layout.ranks={ranks}"])
        table_row(f"Pong steps a second, {ranks} ranks", f"{speed:,.0f}")


def main() -> None:
    parts = {part.__name__: part for part in (solving, growth, pixels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    table_row("Measure", "Value")
    table_row("---", "--:")
    for part in [parts[only]] if only else parts.values():
        part()


if __name__ == "__main__":
    main()
