"""Judges a Connect Four run by a perfect solver, and times AlphaZero against OpenSpiel's."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from statistics import fmean, median

import numpy as np
from peers.launch import PEERS_FOLDER, python_of
from support.runs import output_of, summary_of, table_row, trained

from rollcast.experiments import load_policy
from rollcast.runtime.machine import usable_cores

SIMULATIONS = 0, 16, 64, 256, 1024, 4096
_PEERS = Path(__file__).resolve().parents[1] / "peers"
_WIDTH = 256
_TIMED_SIMULATIONS = 64
_TIMED_SECONDS = 8


@cache
def positions(seed: int) -> tuple[dict[str, np.ndarray], list[list[int]]]:
    """Return 1,000 observations, and the moves that keep each one's value."""
    from pettingzoo.classic.connect_four.connect_four import raw_env

    file = PEERS_FOLDER / f"connect-four-{seed}.json"
    if not file.exists():
        solver = python_of("BitBully", PEERS_FOLDER), str(_PEERS / "solved_positions.py")
        file.write_text(output_of(*solver, "1000", str(seed)))
    games, best = zip(*json.loads(file.read_text()), strict=True)
    env = raw_env()
    seen = []
    for moves in games:
        env.reset()
        for move in moves:
            env.step(move)
        seen.append(env.observe(env.agent_selection))
    return {key: np.stack([x[key] for x in seen]) for key in seen[0]}, list(best)


def judge(run: Path, simulations: int, seed: int = 0) -> tuple[float, float]:
    """Return the percentage of moves that keep the value, and the ms that one takes alone."""
    observations, best = positions(seed)
    policy = load_policy(run)
    moves = policy.search(observations, simulations)
    seconds = []
    for row in range(15):
        started = time.perf_counter()
        policy.search({key: x[row] for key, x in observations.items()}, simulations)
        seconds.append(time.perf_counter() - started)
    kept = fmean(move in allowed for move, allowed in zip(moves, best, strict=True))
    return 100 * kept, 1000 * median(seconds)


def _peer(form: str) -> tuple[float, int]:
    """Return the simulations a second of an actor on each core, and its network's size."""
    script = python_of("OpenSpiel", PEERS_FOLDER), str(_PEERS / "open_spiel_self_play.py")
    settings = *map(str, (_TIMED_SECONDS, _TIMED_SIMULATIONS, _WIDTH)), form
    os.environ["JAX_PLATFORMS"] = "cpu"
    commands = [("taskset", "-c", str(core), *script, *settings) for core in usable_cores()]
    with ThreadPoolExecutor(len(commands)) as pool:
        reports = list(pool.map(lambda command: json.loads(output_of(*command)), commands))
    return sum(report["speed"] for report in reports), reports[0]["parameters"]


def compare_speed(overrides: list[str]) -> None:
    """Rollcast's time includes its learning, and the peer's does not."""
    settings = [
        *("agent=alphazero", "environment=connect-four", "training.steps=80000"),
        f"agent.network={Path(__file__).with_name('open_spiel_torso.py')}:Torso",
        f"agent={{network_kwargs:{{width:{_WIDTH}}},hidden:[{_WIDTH}]}}",
        f"agent.simulations={_TIMED_SIMULATIONS}",
    ]
    turns = []
    for _ in range(3):
        (shipped, size), (compiled, _) = map(_peer, ("shipped", "jit"))
        with trained([*settings, *overrides]) as run:
            parameters = load_policy(run).module.parameters()
            if (ours := sum(x.numel() for x in parameters)) != size:
                raise SystemExit(f"The networks have {ours:,} and {size:,} parameters.")
            # A search whose last pass would be of one action leaves that pass out.
            speed = summary_of(run)["steps_per_second"] * (_TIMED_SIMULATIONS - 1)
        turns.append((speed, shipped, compiled))
    for name, column in {"as shipped": 1, "with its inference compiled": 2}.items():
        ratios = [turn[0] / turn[column] for turn in turns]
        speeds = (f"{median(turn[n] for turn in turns):,.0f}" for n in (column, 0))
        spread = f"{median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
        table_row(f"Simulations a second: OpenSpiel {name}, and Rollcast", *speeds, spread)
