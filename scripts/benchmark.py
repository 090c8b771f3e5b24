"""Times Rollcast and its fastest peer in turn on the same work. Use an otherwise idle machine."""

import argparse
import json
import math
import os
import re
import sys
import time
from collections import defaultdict, deque
from contextlib import closing
from pathlib import Path

from peers.launch import PEERS_FOLDER, Peers
from safetensors.numpy import load_file
from support.limits import environment_limit, flop_per_step, product_rate
from support.runs import Timing, finish, seconds_for, summary_of, training
from support.speed_tables import START_UP, Row, print_tables
from support.timed_run import time_and_stop
from support.workloads import WORKLOADS, Workload

from rollcast.runtime.run_files import LOG

ROOT = Path(__file__).resolve().parents[1]
_PEER_TURN_S = 2.5
"""A peer's turn runs on to the end of a round, and none of it goes on starting up."""


def time_rollcast(work: Workload, python: str, *overrides: str) -> tuple[Timing, str]:
    """Return one turn's timing, and the `layout.envs` that it ran with."""
    with training([*work.settings, "training.seconds=null", *overrides], python) as (process, run):
        timed, megabytes = time_and_stop(process, run, work.seconds, not work.uses_replay)
        check_compiled(work, (run / LOG).read_text())
        saved = load_file(max(run.glob("checkpoints/step-*/learner.safetensors")))
        envs = json.loads((run / "profile.json").read_text())["layout"]["envs"]
    speed = timed.steps / timed.seconds
    return Timing(speed, megabytes, timed.updates / timed.steps, saved["parameters"].size), envs


def check_compiled(work: Workload, log: str) -> None:
    """Exit unless the log's `update` row says that the update was compiled."""
    row = re.search(r"\bupdate {2,}(.*)", log)
    if not row or "compiled" not in row[1]:
        found = f"says {row[1]!r}" if row else "is missing"
        sys.exit(f"{work.agent} on {work.env_id} was not compiled: its `update` row {found}.")


def extra_parameters(work: Workload) -> int:
    """Return how many more parameters Rollcast counts than a peer does, for the same networks."""
    # Rollcast keeps the temperature among its parameters, and the peers keep it apart.
    temperature = int(work.agent in ("sac", "tqc", "crossq"))
    # With normalisation off, SBX's CrossQ actor still has an unused scale and shift for each input.
    unused = 2 * work.observation[0] if work.agent == "crossq" else 0
    return temperature - unused


def check_same_work(work: Workload, ours: Timing, theirs: Timing) -> None:
    """Exit unless both sides trained networks of one size, with as many updates for each step."""
    same_size = ours.parameters - theirs.parameters == extra_parameters(work)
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
            if options.served and envs == "server":
                pair["Served"] = pair["Default"]
            elif options.served:
                pair["Served"], _ = time_rollcast(work, sys.executable, "layout.envs=server")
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
    memory_format = ", channels last" if work.has_pixels else ""
    rows[name] = {"peer": f"{peer.peer}{memory_format}", "turns": turns, "envs": envs}
    if options.limits:
        rows[name] |= {
            "product_rate": product_rate(),
            # Emulated frames repeat themselves, so most of their products are skipped.
            "flop_per_step": None if work.is_emulated else flop_per_step(work),
            "environment_limit": environment_limit(work),
        }
    return rows


def seconds_to_solve(seed: int) -> float:
    """Return how long `rollcast train` takes to exit, or infinity if it misses its target."""
    started = time.perf_counter()
    with training([f"seed={seed}"]) as (process, run):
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
    seconds_to_solve(0)  # its kernels compile once, on the first run
    seconds = defaultdict(list)
    for seed in range(options.pairs):
        seconds["Peer"].append(seconds_for(*zoo, str(seed), str(peer.threads)))
        seconds["Rollcast"].append(seconds_to_solve(seed))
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
    add("--no-served", dest="served", action="store_false", help="time only the default layout")
    add("--no-limits", dest="limits", action="store_false", help="skip the machine's limits")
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
        default=PEERS_FOLDER,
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
