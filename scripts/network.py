"""Measures the speed that a run keeps over a slow link, over a narrow one, and on two ranks.

The link is a relay on loopback, with shared memory off. Use an otherwise idle machine.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from support.relay import FAR, NEAR, free_ports
from support.runs import summary_of, table_row, trained
from support.workloads import WORKLOADS

_RELAY = sys.executable, str(Path(__file__).with_name("support") / "relay.py")
_SERVER = str(Path(sys.executable).with_name("envserver"))
_WORKERS = 2


class Turn(NamedTuple):
    speed: float
    bytes_per_step: float | None


class Case(NamedTuple):
    title: str
    target: float
    measured: Callable[[], Turn]
    reference: Callable[[], Turn]


def turn(overrides: Sequence[str]) -> Turn:
    with trained(overrides) as run:
        profile = json.loads((run / "profile.json").read_text())
        return Turn(summary_of(run)["steps_per_second"], profile.get("bytes_per_step"))


@contextmanager
def started(*command: str) -> Iterator[None]:
    """Run a program for the length of the block, from its first line of output."""
    environment = os.environ | {"ROLLCAST_SHARED_MEMORY": "0"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.terminate()


def turn_over(link: Sequence[str], env: str, envs: int, overrides: Sequence[str]) -> Turn:
    """Train with a server behind the relay. `link` has the relay's options."""
    port = free_ports(1 + _WORKERS).start
    ports = f"--bind={FAR}:{port}", f"--worker-ports={port + 1}-{port + _WORKERS}"
    with (
        started(_SERVER, env, f"--envs={envs}", f"--workers={_WORKERS}", *ports),
        started(*_RELAY, str(port), str(1 + _WORKERS), *link),
    ):
        own = [word for word in overrides if not word.startswith("environment.id=")]
        return turn([*own, f"environment.servers=[{NEAR}:{port}]"])


def cases(scale: float, overrides: list[str]) -> dict[str, Case]:
    cheetah = WORKLOADS["cheetah-ppo"]._replace(envs=32, unroll=128, minibatch=1024, updates=16)
    over_cheetah = [*cheetah.for_rounds(round(100 * scale)), *overrides]
    cheetahs = partial(turn_over, env=cheetah.env_id, envs=32, overrides=over_cheetah)
    over_pong = [*WORKLOADS["pong-ppo"].for_rounds(round(30 * scale)), *overrides]
    pongs = partial(turn_over, env="pong", envs=8, overrides=over_pong)
    cartpole = [*WORKLOADS["cartpole-ppo"].for_rounds(round(1000 * scale)), *overrides]
    return {
        "slow": Case(
            "PPO on 32 HalfCheetahs, a 20 ms round trip",
            0.8,
            partial(cheetahs, ["--round-trip-ms=20"]),
            partial(cheetahs, []),
        ),
        "narrow": Case(
            "PPO on 8 Pongs, 20 Mbit/s", 0.9, partial(pongs, ["--mbit=20"]), partial(pongs, [])
        ),
        "ranks": Case(
            "cartpole-ppo on two ranks of one core",
            0.85,
            partial(turn, [*cartpole, "layout.ranks=2"]),
            partial(turn, cartpole),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="slow, narrow or ranks (all), and overrides")
    parser.add_argument("--pairs", type=int, default=3, help="of turns, for the median (3)")
    parser.add_argument("--scale", type=float, default=1, help="of each turn's length (1)")
    given = parser.parse_intermixed_args()
    known = cases(given.scale, [word for word in given.words if "=" in word])
    names = [word for word in given.words if "=" not in word] or list(known)
    if unknown := set(names) - set(known):
        parser.error(f"there is no case {unknown.pop()}")
    table_row("Case", "Steps/s", "Reference", "Ratio", "Target", "Bytes a step", "The reference's")
    table_row("---", *["--:"] * 6)
    for case in map(known.__getitem__, names):
        pairs = [(case.measured(), case.reference()) for _ in range(given.pairs)]
        ratio = median(ours.speed / reference.speed for ours, reference in pairs)
        speeds = [f"{median(x.speed for x in side):,.0f}" for side in zip(*pairs, strict=True)]
        sizes = [f"{x.bytes_per_step:,.0f}" if x.bytes_per_step else "" for x in pairs[-1]]
        table_row(case.title, *speeds, f"{ratio:.2f}", case.target, *sizes)


if __name__ == "__main__":
    main()
