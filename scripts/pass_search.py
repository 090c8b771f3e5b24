"""Scores a random policy and greedy search on the held-out Csmith programs, against `opt -Oz`."""

import math
import os
from multiprocessing import Pipe
from statistics import geometric_mean

from support.runs import table_row

from rollcast.envserver.envs.llvm.compiler import ModuleOptimizer
from rollcast.envserver.envs.llvm.features import bodies, instcount
from rollcast.envserver.envs.llvm.ordering import STEPS, PassOrdering
from rollcast.envserver.envs.llvm.passes import PASSES
from rollcast.envserver.envs.llvm.programs import Programs


def size(program: ModuleOptimizer) -> int:
    return instcount(bodies(program.text))[0]


def size_after(program: ModuleOptimizer, name: str) -> float:
    """Return the size after a pass, which is run in a forked process. A crash gives infinity."""
    receiver, sender = Pipe()
    pid = os.fork()
    if pid == 0:
        sender.send(size(program) if program.run(name) else math.inf)
        os._exit(0)
    _, status = os.waitpid(pid, 0)
    return math.inf if status else receiver.recv()


def greedy(program: ModuleOptimizer) -> int:
    """Try every pass at each step, and keep the best, until none helps."""
    for _ in range(STEPS):
        smallest, name = min((size_after(program, name), name) for name in PASSES)
        if smallest >= size(program):
            break
        program.run(name)
    return size(program)


def play_randomly(env: PassOrdering, task: str) -> dict:
    """Play one episode of random allowed passes, and return its last `info`."""
    info = env.reset(options={"task": task})[1]
    while "action_mask" in info:
        info = env.step(env.action_space.sample(info["action_mask"]))[-1]
    return info


def main() -> None:
    programs = Programs(0, None, ())
    env = PassOrdering("instcount")
    rows = []
    env.action_space.seed(0)
    table_row("Program", "-Oz", "Random", "Greedy")
    for task in programs.sets["csmith/test"]:
        start = programs.prepare(task)[0].read_bytes()
        random = play_randomly(env, task)
        counts = random["instruction_count_oz"], random["instruction_count_final"]
        rows.append((*counts, greedy(ModuleOptimizer(start))))
        table_row(task, *rows[-1])
    env.close()
    means = (geometric_mean(row[0] / row[column] for row in rows) for column in (1, 2))
    table_row("Geometric mean of -Oz over it", 1, *(f"{mean:.3f}" for mean in means))


if __name__ == "__main__":
    main()
