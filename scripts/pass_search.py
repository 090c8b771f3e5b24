"""Scores a run of `environment=llvm` on Csmith's programs, alone and with search, against -Oz.

Each result is compiled and run, and must print the checksum that the program printed before.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import Any, NamedTuple

import numpy as np
import psutil
from support.runs import table_row

from rollcast.envserver.envs.llvm.features import bodies, instcount
from rollcast.envserver.envs.llvm.ordering import PipelineOrdering
from rollcast.envserver.envs.llvm.programs import Programs, compile_csmith, output_of
from rollcast.envserver.envs.llvm.shrinking import shrink
from rollcast.experiments import load_policy
from rollcast.experiments.run_folder import RunFolder


class Result(NamedTuple):
    over_opt: float
    over_clang: float
    seconds: float
    cpu_seconds: float
    is_same: bool | None
    """Whether the checksum is the same, or None if the program did not end even before."""


class RandomPolicy:
    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def predict(self, *arguments: Any) -> tuple[int, None]:
        return self._rng.choice(np.flatnonzero(arguments[-1])), None


def checksum(bitcode: bytes) -> bytes | None:
    """Return what the program prints, or None if it fails or takes over a second of CPU time."""
    with tempfile.TemporaryDirectory() as folder:
        program = str(Path(folder, "program"))
        output_of("clang", "-w", "-xir", "-", "-o", program, stdin=bitcode)
        done = subprocess.run(["sh", "-c", 'ulimit -t 1; exec "$0"', program], capture_output=True)
    return None if done.returncode else done.stdout


def cpu_seconds() -> float:
    process = psutil.Process()
    return float(sum(sum(x.cpu_times()[:4]) for x in [process, *process.children()]))


def summarize(name: str, results: list[Result]) -> None:
    ending = [x for x in results if x.is_same is not None]
    scores = (
        geometric_mean(x.over_opt for x in results),
        geometric_mean(x.over_opt for x in ending) if ending else float("nan"),
        median(x.over_opt for x in results),
        geometric_mean(x.over_clang for x in results),
    )
    times = [x.seconds for x in results], [x.cpu_seconds for x in results]
    table_row(
        name,
        *(f"{score:.3f}" for score in scores),
        *(f"{fmean(x):.1f}, {max(x):.1f}" for x in times),
        f"{sum(x.is_same is True for x in ending)} of {len(ending)}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--set", default="csmith/validation", help="or csmith/report, at the end")
    parser.add_argument("--programs", type=int, help="only the first so many")
    parser.add_argument("--search", type=int, nargs="*", default=[16, 64], help="simulations")
    parser.add_argument("--random", action="store_true", help="also score random actions")
    arguments = parser.parse_args()
    policy = load_policy(arguments.run)
    players: dict[str, tuple[Any, int]] = (
        {"Random": (RandomPolicy(), 0)} if arguments.random else {}
    )
    players |= {"Policy": (policy, 0)} | {f"Search of {n}": (policy, n) for n in arguments.search}
    results: dict[str, list[Result]] = {name: [] for name in players}
    kwargs = RunFolder.find_one(arguments.run).read_config()["environment"]["kwargs"]
    table_row("Program", "opt -Oz", "clang -Oz", *players, "Checksums")
    with closing(PipelineOrdering(**kwargs)) as env:
        for task in env.task_sets[arguments.set][: arguments.programs]:
            expected = checksum(Programs(0, None, ()).prepare(task)[0].read_bytes())
            text = compile_csmith(task.partition("/")[2], "-Oz", "-w", "-S", "-emit-llvm")
            clang = instcount(bodies(text.decode()))[0]
            counts = []
            for name, player in players.items():
                started = np.array([time.perf_counter(), cpu_seconds()])
                (count, bitcode, _), info = shrink(env, task, *player)
                took = np.array([time.perf_counter(), cpu_seconds()]) - started
                oz = info["instruction_count_oz"]
                is_same = None if expected is None else checksum(bitcode) == expected
                results[name].append(Result(oz / count, clang / count, took[0], took[1], is_same))
                counts.append(count)
            same = all(x[-1].is_same for x in results.values())
            verdict = "does not end" if expected is None else "same" if same else "DIFFER"
            table_row(task, oz, clang, *counts, verdict)
    print("\nGeometric means of the baseline's instructions over the result's. Times: mean, most.")
    scores = "opt -Oz", "Programs that end", "Median", "clang -Oz"
    table_row("Player", *scores, "Seconds", "CPU seconds", "Checksums equal")
    for name, own in results.items():
        summarize(name, own)
    sys.exit(any(x.is_same is False for own in results.values() for x in own))


if __name__ == "__main__":
    main()
