"""Times Rollcast and its fastest peer in turn on the same work. Use an otherwise idle machine."""

import argparse
import json
import math
import os
import sys
import time
from collections import defaultdict, deque
from contextlib import closing
from pathlib import Path

from peers.launch import Peers
from safetensors.numpy import load_file
from support.limits import environment_limit, flop_per_step, product_rate
from support.runs import Timing, finish, peak_megabytes, seconds_for, summary_of, training
from support.speed_tables import START_UP, Row, print_tables
from workloads import WORKLOADS, Workload

from rollcast.runtime.progress import STEPS, ProgressReader
from rollcast.runtime.run_files import LOG, PROGRESS

ROOT = Path(__file__).resolve().parents[1]
_PEER_TURN_S = 2.5
"""A peer's turn runs on to the end of a round, and none of it goes on starting up."""


def time_rollcast(work: Workload, python: str, *overrides: str) -> tuple[Timing, str]:
    """Return one turn's timing, and the `layout.envs` that it ran with."""
    for factor in 1, 2, 4:
        with training([*work.scaled(factor).settings, *overrides], python) as (process, run):
            megabytes = peak_megabytes(process)
            summary = summary_of(run)
            speed = summary["steps_per_second"]
            # The first round is not timed. If it took most of the turn, take a longer one.
            if not speed or (summary["steps"] - work.round_steps) / speed < work.seconds / 3:
                continue
            if work.update_path not in (run / LOG).read_text():
                sys.exit(f"{work.agent} did not update by {work.update_path}.")
            last_row = list(ProgressReader(run / PROGRESS).new_rows())[-1].by_column()
            updates_per_step = float(last_row["train/n_updates"]) / float(last_row[STEPS])
            saved = load_file(max(run.glob("checkpoints/step-*/learner.safetensors")))
            envs = json.loads((run / "profile.json").read_text())["layout"]["envs"]
            return Timing(speed, megabytes, updates_per_step, saved["parameters"].size), envs
    sys.exit("The first round takes most of a turn on this machine. Raise --scale.")


def check_same_work(work: Workload, ours: Timing, theirs: Timing) -> None:
    """Exit unless both sides trained networks of one size, with as many updates for each step."""
    # Rollcast keeps SAC's temperature among its parameters.
    same_size = ours.parameters - theirs.parameters == (work.agent == "sac")
    if not same_size or not math.isclose(ours.updates_per_step, theirs.updates_per_step):
        sys.exit(f"The two sides did different work on {work.env_id}:\n{ours}\n{theirs}")


def compare(name: str, variants: list[str], peers: Peers, options: argparse.Namespace) -> dict:
    """Time a workload in turn with its peer and its variants. Return a row for each."""
    work = WORKLOADS[name].scaled(options.scale)
    peer_turn_s = options.scale * _PEER_TURN_S
    turns = defaultdict(list)
    with closing(peers.start_best(name, work.peers, peer_turn_s)) as peer:
        sides = deque([("Default", work)])
        sides += ((variant, WORKLOADS[variant].scaled(options.scale)) for variant in variants)
        for _ in range(options.pairs):
            pair = {"Peer": peer.take_turn(peer_turn_s)}
            for side, varied in sides:
                pair[side], envs = time_rollcast(varied, sys.executable)
            sides.rotate()  # a turn's speed can depend on what ran just before it
            if envs == "server":
                pair["Served"] = pair["Default"]
            else:
                pair["Served"], _ = time_rollcast(work, sys.executable, "layout.envs=server")
            if options.before:
                pair["Before"], _ = time_rollcast(work, options.before)
            speeds = ", ".join(f"{side} {timing.speed:,.0f}" for side, timing in pair.items())
            print(f"{name}: {speeds}", file=sys.stderr)
            for side, timing in pair.items():
                if side != "Peer":
                    check_same_work(work, timing, pair["Peer"])
                turns[side].append(timing._asdict())
    # A variant is compared with the plain workload.
    rows = {
        variant: {"peer": name, "turns": {"Peer": turns["Default"], "Default": turns.pop(variant)}}
        for variant in variants
    }
    rows[name] = {
        "peer": f"{peer.peer}{', channels last' if work.is_camera else ''}",
        "turns": turns,
        "envs": envs,
        "product_rate": product_rate(),
        # Emulated frames repeat themselves, so most of their products are skipped.
        "flop_per_step": None if work.is_emulated else flop_per_step(work),
        "environment_limit": environment_limit(work),
    }
    return rows


def seconds_to_solve(seed: int, python: str) -> float:
    """Return how long `rollcast train` takes to exit, or infinity if it misses its target."""
    started = time.perf_counter()
    with training([f"seed={seed}"], python) as (process, run):
        finish(process)
        seconds = time.perf_counter() - started
        return seconds if summary_of(run)["stop_reason"] == "target_return" else math.inf


def compare_start_up(peers: Peers, options: argparse.Namespace) -> Row:
    """Time whole commands that solve CartPole, with a new seed for each pair."""
    # That workload has the sizes of the Zoo's recipe.
    trial = peers.start_best("cartpole-ppo-small", ("Stable-Baselines3",), _PEER_TURN_S)
    trial.close()
    peer = trial.peer
    zoo = sys.executable, str(ROOT / "scripts/peers/zoo.py")
    pythons = {"Rollcast": sys.executable} | ({"Before": options.before} if options.before else {})
    seconds_to_solve(0, sys.executable)  # its kernels compile once, on the first run
    seconds = defaultdict(list)
    for seed in range(options.pairs):
        seconds["Peer"].append(seconds_for(*zoo, str(seed), str(peer.threads)))
        for side, python in pythons.items():
            seconds[side].append(seconds_to_solve(seed, python))
        latest = ", ".join(f"{side} {times[-1]:.2f} s" for side, times in seconds.items())
        print(f"{START_UP}: {latest}", file=sys.stderr)
    return {"peer": str(peer), "seconds": seconds}


def read_options() -> argparse.Namespace:
    names = [*WORKLOADS, START_UP]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help=f"all of {', '.join(names)} by default")
    add("--pairs", type=int, default=3, help="turns that each side takes (3)")
    add("--scale", type=float, default=1, help="multiplies each turn's length")
    add("--before", metavar="PYTHON", help="also time the Rollcast that this Python has")
    add("--all-peers", action="store_true", help="try the slower peers too, and choose afresh")
    add("--report", action="store_true", help="time nothing, and print the stored results")
    add(
        "--results",
        type=Path,
        default=ROOT / "runs/benchmark.json",
        help="gets each row as it ends, and keeps those not timed again (runs/benchmark.json)",
    )
    add(
        "--peers",
        type=lambda text: Path(text).resolve(),
        default=os.environ.get("ROLLCAST_PEERS", str(ROOT / ".tools/peers")),
        help="the folder for the peers' environments ($ROLLCAST_PEERS, or .tools/peers)",
    )
    options = parser.parse_args()
    if unknown := set(options.rows) - set(names):
        parser.error(f"no row {', '.join(unknown)}; choose from {', '.join(names)}")
    if options.pairs < 1 or options.scale <= 0:
        parser.error("--pairs and --scale must be above 0")
    options.rows = [] if options.report else options.rows or names
    return options


def main() -> None:
    options = read_options()
    # Either would slow one side or both, and neither is set on a usual machine.
    os.environ.pop("OPENBLAS_CORETYPE", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    peers = Peers(options.peers, options.all_peers)
    variants_of = defaultdict(list)
    for name in options.rows:
        plain = WORKLOADS[name].variant_of if name in WORKLOADS else None
        variants_of[plain or name] += [name] if plain else []
    rows = json.loads(options.results.read_text()) if options.results.exists() else {}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for name, variants in variants_of.items():
        if name == START_UP:
            rows[name] = compare_start_up(peers, options)
        else:
            rows |= compare(name, variants, peers, options)
        options.results.write_text(json.dumps(rows, indent=1))
    print_tables(rows)


if __name__ == "__main__":
    main()
