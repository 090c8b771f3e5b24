"""Trains each preset on 5 seeds, tests each on 100 episodes, and checks the median return."""

import argparse
import math
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from statistics import median
from typing import NamedTuple

from support.runs import ROLLCAST, output_of, summary_of, table_row, trained
from workloads import WORKLOADS

from rollcast.experiments import evaluate
from rollcast.experiments.config.overrides import parse
from rollcast.experiments.config.resolve import resolve

# The median test return that passes, for each environment.
MARKS = {
    "cartpole": 475,
    "acrobot": -100,
    "lunarlander": 200,
    "pendulum": -200,
    "mountaincar-continuous": 90,
    "inverted-pendulum": 950,
}
_OPENCL_ACTING = ["layout.inference=opencl"]
VARIANTS = {
    "": [],
    "opencl-acting": _OPENCL_ACTING,
    "opencl-all": [
        *_OPENCL_ACTING,
        "layout.learning=opencl",
        "layout.replay=opencl",
        "agent.prioritized=true",
    ],
    "opencl-binary": _OPENCL_ACTING,
    "timed-large": WORKLOADS["cartpole-ppo"].hyperparameters,
    "timed-scalar": WORKLOADS["cartpole-ppo-scalar"].hyperparameters,
    "timed": WORKLOADS["cartpole-dqn"].hyperparameters,
    "timed-own-loss": WORKLOADS["cartpole-ppo-own-loss"].hyperparameters,
}


class Case(NamedTuple):
    agent: str
    environment: str
    budget: int
    """The most steps that training may take."""
    ranks: int = 1
    variant: str = ""
    """A key of `VARIANTS`."""

    @property
    def name(self) -> str:
        name = f"{self.agent}-{self.environment}-{self.ranks}"
        return f"{name}-{self.variant}" if self.variant else name


CASES = [
    Case("ppo", "cartpole", 100_000),
    Case("ppo", "cartpole", 100_000, ranks=2),
    Case("ppo", "cartpole", 100_000, ranks=8),
    Case("dqn", "cartpole", 50_000),
    Case("dqn", "cartpole", 50_000, ranks=2),
    Case("apex", "cartpole", 200_000),
    Case("a2c", "cartpole", 500_000),
    Case("impala", "cartpole", 1_000_000),
    Case("reinforce", "cartpole", 1_000_000),
    Case("dqn", "acrobot", 100_000),
    Case("a2c", "acrobot", 500_000),
    Case("ppo", "acrobot", 1_000_000),
    Case("ppo", "lunarlander", 1_000_000),
    Case("ddpg", "pendulum", 20_000),
    Case("ddpg", "pendulum", 20_000, ranks=2),
    Case("td3", "pendulum", 20_000),
    Case("sac", "pendulum", 20_000),
    Case("ppo", "pendulum", 200_000),
    Case("ddpg", "mountaincar-continuous", 300_000),
    Case("ppo", "inverted-pendulum", 100_000),
    Case("sac", "inverted-pendulum", 20_000),
    Case("ppo", "cartpole", 100_000, variant="opencl-acting"),
    Case("dqn", "cartpole", 50_000, variant="opencl-acting"),
    Case("dqn", "cartpole", 50_000, variant="opencl-binary"),
    Case("dqn", "cartpole", 50_000, variant="opencl-all"),
    Case("ppo", "cartpole", 100_000, variant="timed-large"),
    Case("ppo", "cartpole", 100_000, variant="timed-scalar"),
    Case("ppo", "cartpole", 100_000, variant="timed-own-loss"),
    Case("dqn", "cartpole", 50_000, variant="timed"),
]


@contextmanager
def variant_settings(case: Case) -> Iterator[list[str]]:
    """Give the variant's overrides. For `opencl-binary`, first generate a kernel to act with."""
    if case.variant != "opencl-binary":
        yield VARIANTS[case.variant]
        return
    untrained = [f"agent={case.agent}", f"environment={case.environment}", "training.steps=1"]
    with trained(untrained) as run:
        specs = {run / "device.in": "platform=none\nDDR 1", run / "algo.in": "N 8\nT 1\nM 1\nK 1"}
        for path, text in specs.items():
            path.write_text(text)
        output_of(*ROLLCAST, "fpga", "generate", *map(str, specs), f"--run={run}", f"--out={run}")
        output_of(*ROLLCAST, "fpga", "emulate", str(run))
        yield [*VARIANTS[case.variant], f"layout.bitstream={run / 'top.bin'}"]


class Result(NamedTuple):
    test_return: float
    steps: int


def train_and_test(case: Case, overrides: list[str], seed: int) -> Result:
    preset = {"agent": case.agent, "environment": case.environment}
    config = resolve(preset | parse(overrides))
    # A run stops at the end of a round, so only whole rounds fit in the budget.
    batch = config.environment.count * config.agent.unroll
    settings = preset | {
        "seed": seed,
        "layout.ranks": case.ranks,
        "training.steps": min(config.training.steps, case.budget // batch * batch),
        "agent.schedule_steps": config.training.steps,
    }
    started = time.perf_counter()
    try:
        with trained([*(f"{key}={value}" for key, value in settings.items()), *overrides]) as run:
            test_return = evaluate(run, "testing.episodes=100")["mean_return"]
            result = Result(test_return, summary_of(run)["steps"])
    except SystemExit as failure:  # the seed fails, and the other cases go on
        print(failure, file=sys.stderr)
        result = Result(-math.inf, 0)
    took = f"{time.perf_counter() - started:.0f} s"
    print(f"{case.name}, seed {seed}: {result.test_return:.1f} in {took}", file=sys.stderr)
    return result


def next_seeds(case: Case, results: list[Result], seeds: int, quick: bool) -> range:
    """Return the seeds to train next. With `quick`, the fewest that could settle the median."""
    if not quick:
        return range(len(results), seeds)
    passes = sum(result.test_return >= MARKS[case.environment] for result in results)
    short_of_majority = seeds // 2 + 1 - max(passes, len(results) - passes)
    return range(len(results), min(seeds, len(results) + short_of_majority))


def run_cases(
    cases: list[Case], overrides: list[str], options: argparse.Namespace
) -> dict[Case, list[Result]]:
    results: dict[Case, list[Result]] = {case: [] for case in cases}
    if options.jobs > 1:  # the jobs already fill the cores
        overrides = ["layout.threads=1", *overrides]
    with ExitStack() as stack:
        settings = {case: stack.enter_context(variant_settings(case)) for case in cases}
        # Processes, so that tests run side by side, and each job loads the kernels once.
        pool = ProcessPoolExecutor(options.jobs, get_context("spawn"))
        stack.callback(pool.shutdown, cancel_futures=True)
        while futures := [
            (case, pool.submit(train_and_test, case, settings[case] + overrides, seed))
            for case in cases
            for seed in next_seeds(case, results[case], options.seeds, options.quick)
        ]:
            for case, future in futures:
                results[case].append(future.result())
    return results


def print_row(case: Case, results: list[Result], seeds: int) -> bool:
    """Print a case's row, and return whether it passed. Seeds not trained count as the worst."""
    returns, steps = zip(*results, strict=True)
    untrained = seeds - len(results)
    least_median = median([*returns, *[-math.inf] * untrained])
    mark = MARKS[case.environment]
    passed = least_median >= mark and 0 < min(steps) <= max(steps) <= case.budget
    table_row(
        f"{case.agent} {case.variant}".strip(),
        case.environment,
        case.ranks,
        f"{case.budget:,}",
        f"{median(steps):,.0f}",
        mark,
        f"{'at least ' if untrained else ''}{least_median:.1f}",
        ", ".join(f"{value:.0f}" for value in returns),
        "pass" if passed else "FAIL",
    )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", help="AGENT-ENVIRONMENT-RANKS or parts, and overrides")
    add("--seeds", type=int, default=5)
    add("--jobs", type=int, default=1, help="runs to train side by side, on one thread each (1)")
    add("--quick", action="store_true", help="stop once most of a case's seeds pass, or most fail")
    options = parser.parse_intermixed_args()
    overrides = [word for word in options.words if "=" in word]
    wanted = [word for word in options.words if "=" not in word] or [""]
    cases = [case for case in CASES if case.name in wanted]
    cases = cases or [case for case in CASES if any(word in case.name for word in wanted)]
    if not cases:
        parser.error(f"nothing matches; the cases are {', '.join(case.name for case in CASES)}")

    results = run_cases(cases, overrides, options)
    table_row("Agent", "Environment", "Ranks", "Budget", "Steps", "Mark", "Median", "Seeds", "")
    table_row("---", "---", *["--:"] * 5, "---", "---")
    passes = [print_row(case, results[case], options.seeds) for case in cases]
    sys.exit(not all(passes))


if __name__ == "__main__":
    main()
