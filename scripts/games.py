"""Measures the marks of the games, and their speed against Stable-Baselines3 and OpenSpiel."""

import argparse
import csv
import importlib.util
import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

from support import connect_four as judged
from support.runs import ROLLCAST, output_of, summary_of, table_row, trained

from rollcast.envserver.check.random_play import play_randomly
from rollcast.experiments import evaluate
from rollcast.experiments.config.resolve import resolve

_GAMES = "testing.episodes=500"
_TIMED_STEPS = 16_000
_TRIAL_STEPS = 4800

Scores = dict[str, float]
"""By what is measured, and its mark."""


def peer(steps: int, seed: int, processes: int, threads: int) -> dict[str, float]:
    if not importlib.util.find_spec("supersuit"):
        sys.exit(f"The peer needs SuperSuit: uv pip install --python {sys.executable} supersuit")
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    numbers = map(str, (steps, seed, processes, threads))
    output = output_of(sys.executable, "-m", "peers.supersuit_ppo", *numbers)
    return json.loads(output.splitlines()[-1])


def speed_after_first_row(run: Path) -> float:
    with (run / "progress.csv").open() as file:
        first, *_, last = csv.DictReader(file)
    steps, seconds = (
        float(last[name]) - float(first[name])
        for name in ("time/total_timesteps", "time/time_elapsed")
    )
    return steps / seconds


def compare_speed(overrides: list[str]) -> None:
    """Give the peer the processes and threads that win a short trial, and then take turns."""
    choices = (0, 1), (2, 1), (2, 2)
    best = max(choices, key=lambda choice: peer(_TRIAL_STEPS, 0, *choice)["speed"])
    pairs = []
    for seed in range(3):
        theirs = peer(_TIMED_STEPS, seed, *best)["speed"]
        with trained(["environment=spread", f"training.steps={_TIMED_STEPS}", *overrides]) as run:
            pairs.append((theirs, speed_after_first_row(run)))
    ratios = [ours / theirs for theirs, ours in pairs]
    theirs, ours = map(median, zip(*pairs, strict=True))
    print(
        f"Game steps a second: Stable-Baselines3 ({best[0]} processes, {best[1]} threads) "
        f"{theirs:,.0f}, Rollcast {ours:,.0f}: {median(ratios):.2f}x "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )


def percentages(run: Path, against: str | Path) -> tuple[list[float], list[float]]:
    """Return the percentages of wins and of losses, from each seat."""
    sides = evaluate(run, _GAMES, against=against)["sides"].values()
    games = [side["wins"] + side["draws"] + side["losses"] for side in sides]
    wins, losses = (
        [100 * side[kind] / n for side, n in zip(sides, games, strict=True)]
        for kind in ("wins", "losses")
    )
    return wins, losses


def tictactoe(folder: Path, settings: list[str]) -> Scores:
    limits = "training.seconds=120", "training.steps=null"
    with trained(["environment=tictactoe", *limits, *settings], folder) as run:
        wins, losses = percentages(run, "random")
    return {
        "% of wins against random, from the worse seat (85)": min(wins),
        "% of losses, from the worse seat (under 2)": max(losses),
    }


def connect_four(folder: Path, settings: list[str]) -> Scores:
    limits = "training.seconds=120", "training.steps=null"
    with trained(["environment=connect-four", *limits, *settings], folder / "early") as early:
        run = folder / "late"
        if not run.exists():
            shutil.copytree(early, run)
    if summary_of(run)["seconds"] < 600:
        output_of(*ROLLCAST, "train", "--resume", str(run), "training.seconds=600")
    return {
        "% of wins against random (98)": fmean(percentages(run, "random")[0]),
        "% of wins against itself at 2 minutes (70)": fmean(percentages(run, early)[0]),
    }


def alphazero(folder: Path, settings: list[str]) -> Scores:
    """Judge it by the solver, and against the whole run of PPO's preset with the same seed."""
    with trained(["agent=alphazero", "environment=connect-four", *settings], folder) as run:
        scores = {"Minutes": summary_of(run)["seconds"] / 60}
    shared = [x for x in settings if x.startswith(("seed=", "layout."))]
    with trained(["environment=connect-four", *shared], Path(f"{folder}-ppo")) as ppo:
        scores["% of wins against PPO (90)"] = fmean(percentages(run, ppo)[0])
    for simulations in judged.SIMULATIONS:
        kept, ms = judged.judge(run, simulations)
        scores[f"% of positions whose value is kept, at {simulations} simulations (95)"] = kept
        scores[f"ms for one move alone, at {simulations} simulations"] = ms
    return scores


def spread(folder: Path, settings: list[str]) -> Scores:
    with trained(["environment=spread", *settings], folder) as run:
        ours = evaluate(run, "testing.episodes=100")["mean_return"]
    kept = folder / "peer.json"
    if not kept.exists():
        seed = int(settings[0].removeprefix("seed="))
        kept.write_text(json.dumps(peer(summary_of(run)["steps"], seed, 0, 1)))
    theirs = json.loads(kept.read_text())["return"]
    return {"Return (the peer's)": ours, "Stable-Baselines3's return": theirs}


def speaker_listener(folder: Path, settings: list[str]) -> Scores:
    recipe = resolve({"environment": "speaker-listener"}).environment.recipe
    random = fmean(play_randomly(recipe).returns)
    with trained(["environment=speaker-listener", *settings], folder) as run:
        ours = evaluate(run, "testing.episodes=100")["mean_return"]
    return {"% of random play's cost (under 50)": 100 * ours / random}


SPEEDS = {"speed": compare_speed, "search-speed": judged.compare_speed}
CASES: dict[str, Callable[[Path, list[str]], Scores]] = {
    "tictactoe": tictactoe,
    "connect-four": connect_four,
    "alphazero": alphazero,
    "spread": spread,
    "speaker-listener": speaker_listener,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"{', '.join([*SPEEDS, *CASES])}, and overrides")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, default=Path("runs/games"), metavar="DIR")
    options = parser.parse_intermixed_args()
    overrides = [word for word in options.words if "=" in word]
    wanted = [word for word in options.words if "=" not in word] or [*SPEEDS, *CASES]
    if unknown := set(wanted) - {*SPEEDS, *CASES}:
        parser.error(f"{unknown.pop()} is not one of {', '.join([*SPEEDS, *CASES])}")
    for name in SPEEDS.keys() & wanted:
        SPEEDS[name](overrides)
    for name in (name for name in CASES if name in wanted):
        by_seed = [
            CASES[name](options.keep / name / f"seed-{seed}", [f"seed={seed}", *overrides])
            for seed in options.seeds
        ]
        for measure in by_seed[0]:
            values = [scores[measure] for scores in by_seed]
            table_row(name, measure, f"{median(values):.1f}", "; ".join(f"{x:.1f}" for x in values))


if __name__ == "__main__":
    main()
