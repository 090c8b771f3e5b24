"""Scores a random policy and greedy search on the held-out Csmith programs, against `opt -Oz`."""

import copy
from statistics import geometric_mean

import numpy as np
from runs import table_row

from rollcast.envserver.envs.llvm.compiler import Optimisation
from rollcast.envserver.envs.llvm.features import bodies, instcount
from rollcast.envserver.envs.llvm.ordering import STEPS
from rollcast.envserver.envs.llvm.passes import PASSES
from rollcast.envserver.envs.llvm.programs import Programs


def size(program: Optimisation) -> int:
    return instcount(bodies(program.text))[0]


def after(program: Optimisation, name: str) -> Optimisation:
    trial = copy.copy(program)
    trial.module = program.module.clone()
    return trial if trial.run(name) else program


def greedy(program: Optimisation) -> int:
    """Try every pass at each step, and keep the best, until none helps."""
    for _ in range(STEPS):
        trials = (trial for name in PASSES if (trial := after(program, name)) is not program)
        if size(best := min(trials, key=size, default=program)) >= size(program):
            break
        program = best
    return size(program)


def at_random(program: Optimisation, rng: np.random.Generator) -> int:
    for name in rng.choice(list(PASSES), STEPS):
        program.run(name)
    return size(program)


def main() -> None:
    programs, rng, rows = Programs(0, None, ()), np.random.default_rng(0), []
    table_row("Program", "-Oz", "Random", "Greedy")
    for task in programs.sets["csmith/test"]:
        start, oz = (file.read_bytes() for file in programs.prepare(task))
        searches = at_random(Optimisation(start), rng), greedy(Optimisation(start))
        rows.append((size(Optimisation(oz)), *searches))
        table_row(task, *rows[-1])
    means = (geometric_mean(row[0] / row[column] for row in rows) for column in (1, 2))
    table_row("Geometric mean of -Oz over it", 1, *(f"{mean:.3f}" for mean in means))


if __name__ == "__main__":
    main()
