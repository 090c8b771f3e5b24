"""Checks `rollcast profile` and `rollcast compose` by measuring. Use an otherwise idle machine."""

import argparse
import json
import timeit
from itertools import product
from pathlib import Path
from statistics import median

from support.runs import ROLLCAST, composed, output_of, speed_of, summary_of, table_row, trained
from workloads import WORKLOADS

from rollcast.runtime.machine import usable_cores
from rollcast.runtime.stopwatch import Stopwatch

TURNS = 3
_WAITING = f"environment.id={Path(__file__).parent / 'support/waiting_env.py'}:Waiting"
_BRIEFLY = "training.steps=null training.target_return=null training.seconds=20 layout.threads=1"
BOUND = {
    "environment": f"{_WAITING} agent.unroll=16 agent.minibatch=null",
    "inference": "agent.hidden=[2048,2048] agent.unroll=128 agent.epochs=1 agent.minibatch=null "
    "environment.group_size=2 layout.lag=0",
    "learning": "agent.hidden=[512,512] environment.count=64 agent.epochs=10",
}
COMPOSED = "cartpole-ppo", "cartpole-ppo-scalar", "cartpole-ppo-small", "cartpole-dqn"


def diagnoses() -> None:
    table_row("Made bound by", "Diagnosis", "Advice", "Steps per second", "With the advice")
    table_row("---", "---", "---", "--:", "--:")
    for stage, overrides in BOUND.items():
        with trained(settings := f"{_BRIEFLY} {overrides}".split()) as run:
            limit = json.loads(output_of(*ROLLCAST, "profile", str(run), "--json"))["limit"]
            before = summary_of(run)["steps_per_second"]
        after = speed_of([*settings, *limit["settings"]])
        advice = " ".join(limit["settings"])
        gain = f"{after:,.0f} ({after / before:.2f}x)"
        table_row(stage, limit["stage"], f"`{advice}`", f"{before:,.0f}", gain)


def cost() -> None:
    """Runs differ by more than it costs, so it is counted: a trace has a span for each reading."""
    stopwatch = Stopwatch()
    each = min(timeit.repeat("with watch('a'): pass", number=10_000, globals=locals())) / 20_000
    table_row("Workload", "Clock readings a second", "Of one core")
    table_row("---", "--:", "--:")
    for name in COMPOSED:
        with trained([*WORKLOADS[name].settings, "--trace"]) as run:
            trace = json.loads((run / "trace.json").read_text())
            summary = summary_of(run)
        spans = trace["traceEvents"] if isinstance(trace, dict) else trace
        rate = len(spans) / summary["steps"] * summary["steps_per_second"]
        table_row(f"`{name}`", f"{rate:,.0f}", f"{rate * each:.2%}")


def forecasts() -> None:
    table_row("Workload", "Choice", "Forecast", "Measured", "Error", "Best by hand", "Choice of it")
    table_row("---", "---", "--:", "--:", "--:", "---", "--:")
    counts = sorted({1, len(usable_cores())})
    for name in COMPOSED:
        settings = WORKLOADS[name].settings
        result = composed(settings)
        chosen = [f"layout.{k}={x}" for k, x in result["mapping"].items() if k != "storage"]
        layouts = {"choice": chosen} | {
            f"{envs}, {ranks} ranks": [f"layout.envs={envs}", f"layout.ranks={ranks}"]
            for envs, ranks in product(["server", "inline"], counts)
        }
        turns = [
            [speed_of([*settings, *words]) for words in layouts.values()] for _ in range(TURNS)
        ]
        speeds = dict(zip(layouts, map(median, zip(*turns, strict=True)), strict=True))
        ours = speeds.pop("choice")
        forecast = result["steps_per_second"]
        best = max(speeds, key=speeds.get)
        choice = "{envs}, {ranks} ranks, {threads} threads".format_map(result["mapping"])
        figures = f"{forecast:,.0f}", f"{ours:,.0f}", f"{forecast / ours - 1:+.0%}"
        table_row(f"`{name}`", choice, *figures, best, f"{ours / speeds[best]:.0%}")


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
