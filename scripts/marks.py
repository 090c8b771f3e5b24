"""Trains presets on several seeds, tests each run, and checks that every seed meets its mark."""

import argparse
import math
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import NamedTuple
from zlib import crc32

from support.mark_cases import CASES, PAPER_CASES, SEEDS, VARIANTS, Case
from support.mark_curves import plot_curves
from support.mixed_log import record_mix
from support.runs import ROLLCAST, output_of, summary_of, table_row, trained
from support.walking import walk

from rollcast.experiments import evaluate
from rollcast.experiments.config.overrides import parse
from rollcast.experiments.config.resolve import resolve
from rollcast.runtime.errors import RollcastError
from rollcast.runtime.release import release

_TEACHER = Case("ppo", "lunarlander", 1_000_000)
_MIX = {10_240: 20_000, 20_480: 20_000, 40_960: 20_000, 204_800: 6000}
"""The steps that PPO is trained for, and those that it then adds to the mixed data set.

With as many of the last policy's as of each other's, cloning alone does almost as well as IQL.
"""
_ON_THE_MIX = ["agent.hidden=[128,128]", "agent.updates_per_step=4", "training.steps=15360"]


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
    score: float
    steps: int
    seconds: float

    def passes(self, case: Case) -> bool:
        return self.score >= case.mark and 0 < self.steps <= case.budget


def run_folder(keep: Path | None, case: Case, seed: int) -> Path | None:
    return keep and keep / case.name / f"seed-{seed}"


def overrides_for(case: Case, overrides: list[str], seed: int) -> list[str]:
    if case.ranks > 1:
        overrides = [x for x in overrides if x != "executor=debug"]
    preset = {"agent": case.agent, "environment": case.environment}
    config = resolve(preset | parse(overrides))
    # A run stops at the end of a round, so only whole rounds fit in the budget.
    envs = config.environment.count or config.agent.envs_per_rank * case.ranks
    batch = envs * config.agent.unroll
    settings = preset | {
        "seed": seed,
        "layout.ranks": case.ranks,
        "training.steps": min(config.training.steps, case.budget // batch * batch),
        "agent.schedule_steps": config.agent.schedule_steps or config.training.steps,
    }
    if case.paper and case.paper.stop_at:
        settings["training.target_return"] = case.paper.stop_at
    return [*(f"{key}={value}" for key, value in settings.items()), *overrides]


def teach(keep: Path, overrides: list[str]) -> Path:
    """Train the teacher that is cloned, record 100 of its episodes, and return its folder."""
    with trained(overrides_for(_TEACHER, overrides, 0), keep / "teacher") as run:
        if not (run / "demonstrations/data").exists():
            output_of(*ROLLCAST, "test", str(run), "--record", str(run / "demonstrations"))
    return run


def mix(keep: Path, overrides: list[str]) -> Path:
    """Return a table of poor and middling policies' steps on Hopper, trained without its tuning."""
    table = keep / "mix" / "steps.parquet"
    if not table.exists():
        runs = {}
        for steps, recorded in _MIX.items():
            settings = overrides_for(Case("ppo", "mujoco", steps), overrides, 100)
            with trained([*settings, "environment.id=Hopper-v5"], keep / f"mix/ppo-{steps}") as run:
                runs[run] = recorded
        record_mix(runs, "Hopper-v5", table)
    return table


def train_and_test(case: Case, overrides: list[str], seed: int, keep: Path | None) -> Result:
    paper = case.paper
    try:
        with trained(overrides_for(case, overrides, seed), run_folder(keep, case, seed)) as run:
            testing = {"episodes": paper.episodes, "stochastic": paper.stochastic} if paper else {}
            tested = evaluate(run, {"testing": {"episodes": 100} | testing})
            score = tested["mean_return"]
            if paper and paper.score == "success":
                score = 100 * tested["metrics"]["is_success"]
            elif paper and paper.score == "teacher":
                score *= 100 / evaluate(keep / "teacher")["mean_return"]
            elif paper and paper.score == "walking":
                print(walking := walk(run), file=sys.stderr)
                score = walking.score
            elif paper and paper.score == "clone":
                cloning = case._replace(agent="bc", paper=None)
                score *= 100 / train_and_test(cloning, overrides, seed, keep).score
            summary = summary_of(run)
            result = Result(score, summary["steps"], summary["seconds"])
    except (SystemExit, RollcastError) as failure:  # the seed fails, and the other cases go on
        print(failure, file=sys.stderr)
        result = Result(-math.inf, 0, 0)
    print(
        f"{case.name}, seed {seed}: {result.score:.4g} in {result.seconds:.0f} s", file=sys.stderr
    )
    return result


def seeds_of(case: Case, options: argparse.Namespace) -> range:
    count = options.seeds or (case.paper.seeds if case.paper else SEEDS)
    return range(options.first_seed, options.first_seed + count)


def next_seeds(case: Case, results: list[Result], options: argparse.Namespace) -> range:
    """Return the seeds to train next. With `quick`, one at a time until one fails."""
    left = seeds_of(case, options)[len(results) :]
    if not options.quick:
        return left
    return left[:1] if all(result.passes(case) for result in results) else range(0)


def run_cases(
    cases: list[Case], overrides: list[str], options: argparse.Namespace
) -> dict[Case, list[Result]]:
    results: dict[Case, list[Result]] = {case: [] for case in cases}
    if options.jobs > 1:  # the jobs already fill the cores
        overrides = ["layout.threads=1", *overrides]
    with ExitStack() as stack:
        settings = {case: stack.enter_context(variant_settings(case)) for case in cases}
        for case in cases:
            if case.paper and case.paper.score == "teacher":
                teacher = teach(options.keep, [x for x in overrides if x.startswith("layout.")])
                settings[case] = [f"agent.dataset='{teacher / 'demonstrations'}'"]
            elif case.paper and case.paper.score == "clone":
                table = mix(options.keep, [x for x in overrides if x.startswith("layout.")])
                settings[case] = [f"agent.dataset='{table}'", *_ON_THE_MIX]
        # Processes, so that tests run side by side, and each job loads the kernels once.
        pool = ProcessPoolExecutor(options.jobs, get_context("spawn"))
        stack.callback(pool.shutdown, cancel_futures=True)
        while futures := [
            (
                case,
                pool.submit(train_and_test, case, settings[case] + overrides, seed, options.keep),
            )
            for case in cases
            for seed in next_seeds(case, results[case], options)
        ]:
            for case, future in futures:
                results[case].append(future.result())
    return results


def report(case: Case, results: list[Result]) -> dict[str, object]:
    """Return a case's row, by column. It passes if its worst seed does, and so its median."""
    scores, steps, seconds = zip(*results, strict=True)
    digits = 2 if abs(case.mark) < 1 else 1
    paper = case.paper
    return {
        "Agent": f"{case.agent} {case.variant}".strip(),
        "Environment": case.environment,
        **({"Published": paper.published} if paper else {"Ranks": case.ranks}),
        "Budget": f"{case.budget:,}",
        "Steps": f"{median(steps):,.0f}",
        "Mark": f"{case.mark:,}",
        "Median": f"{median(scores):,.{digits}f}",
        "Worst seed": f"{min(scores):,.{digits}f}",
        "Seeds": "; ".join(f"{score:,.{digits}f}" for score in scores),
        "Minutes": f"{median(seconds) / 60:.1f}",
        "Result": "pass" if all(result.passes(case) for result in results) else "FAIL",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", help="AGENT-ENVIRONMENT-RANKS or parts, and overrides")
    add("--papers", action="store_true", help="the benchmarks that papers use, which take hours")
    add("--seeds", type=int, help=f"({SEEDS}, or 1 for the longest benchmarks)")
    add("--first-seed", type=int, default=0, help="choose settings on seeds from 100 up (0)")
    add("--jobs", type=int, default=1, help="runs to train side by side, on one thread each (1)")
    add("--quick", action="store_true", help="stop a case at its first seed that fails")
    add(
        "--keep",
        type=Path,
        metavar="DIR",
        help="keep the runs, and go on from any that are there (under runs/marks, with --papers)",
    )
    add(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw the kept runs' curves, and keep their points",
    )
    options = parser.parse_intermixed_args()
    overrides = [word for word in options.words if "=" in word]
    if options.papers and not options.keep:  # other code's or settings' runs must not stand in
        options.keep = Path("runs/marks", f"{release()}-{crc32(repr(overrides).encode()):08x}")
    if options.plot and not options.keep:
        parser.error("--plot needs --keep")
    wanted = [word for word in options.words if "=" not in word] or [""]
    known = PAPER_CASES if options.papers else CASES
    cases = [case for case in known if case.name in wanted]
    cases = cases or [case for case in known if any(word in case.name for word in wanted)]
    if not cases:
        parser.error(f"nothing matches; the cases are {', '.join(case.name for case in known)}")

    results = run_cases(cases, overrides, options)
    rows = [report(case, results[case]) for case in cases]
    table_row(*rows[0])
    table_row(*["---"] * len(rows[0]))
    for row in rows:
        table_row(*row.values())
    if options.plot:
        runs = [
            run_folder(options.keep, case, seed)
            for case in cases
            for seed, result in enumerate(results[case], options.first_seed)
            if result.steps
        ]
        plot_curves(runs, options.plot)
    sys.exit(any(row["Result"] != "pass" for row in rows))


if __name__ == "__main__":
    main()
