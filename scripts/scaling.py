"""Measures steps per second against server workers, and strong and weak scaling over ranks.

Inside a Slurm allocation the ranks spread over its nodes. Use otherwise idle machines.
"""

import argparse
from statistics import median

from matplotlib.figure import Figure
from support.runs import WAITING_ENV, speed_of, table_row

STEPS_PER_WORKER = 64
ROUNDS = 6
TITLES = {
    "workers": "Server workers, an environment each",
    "groups": "Server workers, four environments each",
    "strong": "Ranks, with the environments fixed",
    "weak": "Ranks, with environments in proportion",
}


def speed(ranks: int, workers: int, count: int, overrides: list[str]) -> float:
    size = count // ranks // workers
    unroll = max(1, STEPS_PER_WORKER // size)
    settings = [
        "layout.envs=server",
        f"layout.ranks={ranks}",
        f"layout.workers={workers}",
        f"environment.count={count}",
        f"environment.group_size={size}",
        f"agent.unroll={unroll}",
        "agent.minibatch=null",
        "agent.epochs=4",
        "training.target_return=null",
        f"training.steps={ROUNDS * unroll * count}",
    ]
    if not any(word.startswith(("environment=", "environment.id=")) for word in overrides):
        settings.insert(0, WAITING_ENV)
    return speed_of([*settings, *overrides])


def plot(results: dict[str, dict[int, float]], out: str) -> None:
    figure = Figure(figsize=(3.5 * len(results), 3.2), dpi=90, layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (study, speeds) in zip(panels, results.items(), strict=True):
        sizes = list(speeds)
        axes.loglog(sizes, [speeds[1] * n for n in sizes], "--", color="grey", label="ideal")
        axes.loglog(sizes, list(speeds.values()), "o-", label="measured")
        axes.set(xlabel=TITLES[study], ylabel="Steps per second")
        axes.minorticks_off()
        axes.set_xticks(sizes, map(str, sizes))
        axes.set_yticks(list(speeds.values()), [f"{x:,.0f}" for x in speeds.values()])
        axes.grid(alpha=0.25)
        axes.legend()
    figure.savefig(out)


def counts(text: str) -> list[int]:
    """Parse a list such as `8,32`. It gains 1, which the others are compared with."""
    return sorted({1, *map(int, text.split(","))})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as environment=pong")
    parser.add_argument("--workers", type=counts, default="2,4,8,16,32", help="(%(default)s)")
    parser.add_argument("--ranks", type=counts, default="2,4", help="(%(default)s)")
    parser.add_argument("--study", choices=TITLES, action="append", help="only these (all)")
    parser.add_argument("--workers-per-rank", type=int, default=1, help="when ranks vary (1)")
    parser.add_argument("--turns", type=int, default=1, help="runs to take the median of (1)")
    parser.add_argument("--plot", default="scaling.png")
    arguments = parser.parse_args()
    workers = arguments.workers
    ranks = arguments.ranks
    per_rank = arguments.workers_per_rank
    # Each layout is (ranks, workers per rank, environments).
    layouts = {
        "workers": {n: (1, n, n) for n in workers},
        "groups": {n: (1, n, 4 * n) for n in workers},
        "strong": {n: (n, per_rank, per_rank * ranks[-1]) for n in ranks},
        "weak": {n: (n, per_rank, per_rank * n) for n in ranks},
    }
    table_row("Varied", "Number", "Steps per second", "Of ideal")
    table_row("---", "--:", "--:", "--:")
    results: dict[str, dict[int, float]] = {}
    for study in arguments.study or layouts:
        speeds: dict[int, float] = {}
        for n, layout in layouts[study].items():
            speeds[n] = median(speed(*layout, arguments.overrides) for _ in range(arguments.turns))
            table_row(TITLES[study], n, f"{speeds[n]:,.0f}", f"{speeds[n] / (n * speeds[1]):.0%}")
        results[study] = speeds
    plot(results, arguments.plot)


if __name__ == "__main__":
    main()
