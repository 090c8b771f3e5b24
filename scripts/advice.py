"""Checks `rollcast profile` and `rollcast compose` by measuring. Use an otherwise idle machine."""

import argparse
import json
import timeit
from itertools import product
from statistics import median

from support.runs import (
    ROLLCAST,
    WAITING_ENV,
    composed,
    output_of,
    speed_of,
    summary_of,
    table_row,
    trained,
)
from support.workloads import WORKLOADS

from rollcast.runtime.machine import usable_cores
from rollcast.runtime.stopwatch import Stopwatch

TURNS = 3
_SHORT_RUN = "training.steps=null training.target_return=null training.seconds=20 layout.threads=1"
BOTTLENECKS = {
    "environment": f"{WAITING_ENV} agent.unroll=16 agent.minibatch=null",
    "inference": "agent.hidden=[2048,2048] agent.unroll=128 agent.epochs=1 agent.minibatch=null "
    "environment.group_size=2 layout.lag=0 layout.actors=1",
    "learning": "agent.hidden=[512,512] environment.count=64 agent.epochs=10",
}
WORKLOAD_NAMES = "cartpole-ppo", "cartpole-ppo-scalar", "cartpole-ppo-small", "cartpole-dqn"


def diagnoses() -> None:
    """Make each stage the bottleneck in turn, and measure what following the advice gains."""
    table_row("Made bound by", "Diagnosis", "Advice", "Steps per second", "With the advice")
    table_row("---", "---", "---", "--:", "--:")
    for stage, overrides in BOTTLENECKS.items():
        settings = f"{_SHORT_RUN} {overrides}".split()
        with trained(settings) as run:
            limit = json.loads(output_of(*ROLLCAST, "profile", str(run), "--json"))["limit"]
            before = summary_of(run)["steps_per_second"]
        after = speed_of([*settings, *limit["settings"]])
        advice = " ".join(limit["settings"])
        gain = f"{after:,.0f} ({after / before:.2f}x)"
        table_row(stage, limit["stage"], f"`{advice}`", f"{before:,.0f}", gain)


def cost() -> None:
    """Estimate what profiling costs, as the number of clock readings times the cost of one.

    The cost is too small to see between two runs. A trace has one span for each reading.
    """
    stopwatch = Stopwatch()
    names = {"stopwatch": stopwatch}
    seconds = min(timeit.repeat("with stopwatch('a'): pass", number=10_000, globals=names))
    reading_s = seconds / 20_000  # a stage reads the clock as it begins and as it ends
    table_row("Workload", "Clock readings a second", "Of one core")
    table_row("---", "--:", "--:")
    for name in WORKLOAD_NAMES:
        with trained([*WORKLOADS[name].settings, "--trace"]) as run:
            trace = json.loads((run / "trace.json").read_text())
            summary = summary_of(run)
        spans = trace["traceEvents"] if isinstance(trace, dict) else trace
        rate = len(spans) / summary["steps"] * summary["steps_per_second"]
        table_row(f"`{name}`", f"{rate:,.0f}", f"{rate * reading_s:.2%}")


def forecasts() -> None:
    """Compare the layout that `compose` chooses with its forecast, and with others set by hand."""
    table_row("Workload", "Choice", "Forecast", "Measured", "Error", "Best by hand", "Choice of it")
    table_row("---", "---", "--:", "--:", "--:", "---", "--:")
    counts = sorted({1, len(usable_cores())})
    for name in WORKLOAD_NAMES:
        settings = WORKLOADS[name].scaled(2).settings
        result = composed(settings)
        mapping = result["mapping"]
        chosen = [f"layout.{key}={value}" for key, value in mapping.items() if key != "storage"]
        layouts = {"choice": chosen} | {
            f"{envs}, {ranks} ranks": [f"layout.envs={envs}", f"layout.ranks={ranks}"]
            for envs, ranks in product(["server", "inline"], counts)
        }
        samples = {title: [] for title in layouts}
        for _ in range(TURNS):
            for title, overrides in layouts.items():
                samples[title].append(speed_of([*settings, *overrides]))
        speeds = {title: median(values) for title, values in samples.items()}
        measured = speeds.pop("choice")
        forecast = result["steps_per_second"]
        best = max(speeds, key=speeds.get)
        choice = "{envs}, {ranks} ranks, {threads} threads".format_map(mapping)
        figures = f"{forecast:,.0f}", f"{measured:,.0f}", f"{forecast / measured - 1:+.0%}"
        table_row(f"`{name}`", choice, *figures, best, f"{measured / speeds[best]:.0%}")


def main() -> None:
    parts = {part.__name__: part for part in (diagnoses, cost, forecasts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [parts[only]] if only else parts.values():
        part()
        print()


if __name__ == "__main__":
    main()
