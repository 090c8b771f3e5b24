"""Trains each preset on 5 seeds, tests each on 100 episodes, and checks the median return."""

import argparse
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import NamedTuple

from support.runs import ROLLCAST, mean_test_return, output_of, summary_of, table_row, trained
from workloads import WORKLOADS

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


def train_and_test(case: Case, overrides: list[str], seed: int) -> tuple[float, int, float]:
    """Return the mean test return, and the steps and seconds of training."""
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
    with trained([*(f"{key}={value}" for key, value in settings.items()), *overrides]) as run:
        summary = summary_of(run)
        return mean_test_return(run, 100), summary["steps"], summary["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="AGENT-ENVIRONMENT-RANKS or parts, and overrides")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=1, help="seeds to train side by side (1)")
    arguments = parser.parse_intermixed_args()
    overrides = [word for word in arguments.words if "=" in word]
    wanted = [word for word in arguments.words if "=" not in word] or [""]
    cases = [case for case in CASES if case.name in wanted]
    cases = cases or [case for case in CASES if any(word in case.name for word in wanted)]
    if not cases:
        parser.error(f"nothing matches; the cases are {', '.join(case.name for case in CASES)}")

    table_row("Agent", "Environment", "Ranks", "Budget", "Steps", "Mark", "Median", "Seeds", "")
    table_row("---", "---", *["--:"] * 5, "---", "---")
    missed = False
    for case in cases:
        with variant_settings(case) as variant, ThreadPoolExecutor(arguments.jobs) as pool:
            results = pool.map(
                partial(train_and_test, case, variant + overrides), range(arguments.seeds)
            )
            returns, steps, seconds = zip(*results, strict=True)
        mark = MARKS[case.environment]
        passed = median(returns) >= mark and max(steps) <= case.budget
        missed |= not passed
        seeds = ", ".join(f"{value:.0f}" for value in returns)
        sizes = case.ranks, f"{case.budget:,}", f"{median(steps):,.0f}"
        verdict = mark, f"{median(returns):.1f}", seeds, "pass" if passed else "FAIL"
        table_row(f"{case.agent} {case.variant}".strip(), case.environment, *sizes, *verdict)
        print(f"{case.name} took a median of {median(seconds):.0f} s a seed", file=sys.stderr)
    sys.exit(missed)


if __name__ == "__main__":
    main()
