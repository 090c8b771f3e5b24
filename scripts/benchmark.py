"""Times Rollcast and its fastest peer in turn on the same work. Use an otherwise idle machine."""

import argparse
import json
import math
import os
import platform
import sys
from collections import defaultdict
from operator import truediv
from pathlib import Path
from statistics import median

from peers.launch import Peer, RunningPeer, candidates
from safetensors.numpy import load_file
from support.limits import environment_rate, flop_per_step, product_rate
from support.runs import Timing, peak_megabytes, summary_of, table_row, training
from workloads import WORKLOADS, Workload

from rollcast.runtime.machine import usable_cores
from rollcast.runtime.progress import STEPS, ProgressReader
from rollcast.runtime.run_files import PROGRESS

CORES = len(usable_cores())
_PEER_SHARE_OF_TURN = 0.75
"""A peer's turn runs on to the end of a round, and none of it goes on starting up."""


def time_rollcast(
    work: Workload, *overrides: str, python: str = sys.executable
) -> tuple[Timing, str]:
    """Return one turn's timing, and the `layout.envs` that it ran with."""
    settings = [*work.settings, "checkpoint.replay=false", *overrides]
    with training(settings, python) as (process, run):
        megabytes = peak_megabytes(process)
        last_row = ProgressReader(run / PROGRESS).new_rows()[-1].by_column()
        updates_per_step = float(last_row["train/n_updates"]) / float(last_row[STEPS])
        saved = load_file(max(run.glob("checkpoints/step-*/learner.safetensors")))
        speed = summary_of(run)["steps_per_second"]
        if speed is None:
            sys.exit("The run ended in its first round. Raise --scale.")
        envs = json.loads((run / "profile.json").read_text())["layout"]["envs"]
        return Timing(speed, megabytes, updates_per_step, saved["parameters"].size), envs


def check_same_work(name: str, ours: Timing, theirs: Timing) -> None:
    """Exit unless both sides trained networks of one size, with as many updates for each step."""
    # Rollcast keeps SAC's temperature among its parameters.
    same_size = ours.parameters - theirs.parameters == (WORKLOADS[name].agent == "sac")
    if not same_size or not math.isclose(ours.updates_per_step, theirs.updates_per_step):
        sys.exit(f"The two sides of {name} did different work:\n{ours}\n{theirs}")


def start_best_peer(name: str, arguments: argparse.Namespace) -> tuple[RunningPeer, Timing]:
    """Give each candidate a turn. Return the fastest, still running, and its turn.

    The winner is remembered for this kind of machine, so that later runs skip the others.
    """
    work = WORKLOADS[name]
    file = arguments.peers / "winners.json"
    winners = json.loads(file.read_text()) if file.exists() else {}
    key = f"{name} on {CORES} cores of {platform.node()}"
    choices = candidates(work, work.peers if arguments.all_peers else work.peers[:1], CORES)
    if key in winners and not arguments.all_peers:
        choices = [Peer(*winners[key])]
    best = None
    for peer in choices:
        running = RunningPeer(peer, name, arguments.peers)
        timing = running.take_turn(_PEER_SHARE_OF_TURN * arguments.scale * work.seconds)
        print(f"{name}: {peer}: {timing.speed:,.0f}", file=sys.stderr)
        if best and best[1].speed >= timing.speed:
            running.close()
            continue
        if best:
            best[0].close()
        best = running, timing
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(winners | {key: best[0].peer}, indent=1))
    return best


def time_layouts(name: str, arguments: argparse.Namespace) -> dict[str, Timing]:
    """Give Rollcast one turn in each of the table's columns."""
    work = WORKLOADS[name]
    work = work._replace(seconds=arguments.scale * work.seconds)
    timings = {}
    timings["Default"], envs = time_rollcast(work)
    if envs == "server":  # the default is the served layout
        timings["Served"] = timings["Default"]
    else:
        timings["Served"], _ = time_rollcast(work, "layout.envs=server")
    if arguments.before and not work.variant_of:
        timings["Before"], _ = time_rollcast(work, python=arguments.before)
    speeds = ", ".join(f"{title} {timing.speed:,.0f}" for title, timing in timings.items())
    print(f"{name}: {speeds} (default: {envs})", file=sys.stderr)
    return timings


def ratio_cell(ours: list[Timing], theirs: list[Timing]) -> str:
    """Return the median speed, then the median, least and greatest ratio within a pair."""
    if not ours:
        return ""
    speeds = [timing.speed for timing in ours]
    ratios = list(map(truediv, speeds, (timing.speed for timing in theirs)))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return f"{median(speeds):,.0f}, **{median(ratios):.2f}x** ({spread})"


def limit_cells(work: Workload, speed: float, flop_rate: float) -> list[str]:
    """Return the speed's shares of the matrix-product rate, and of the environments' own rate."""
    # Emulated frames repeat themselves, so Rollcast skips most of their products.
    is_emulated = work.env_id.startswith(("Pong", "Tetris"))
    products = "" if is_emulated else f"{speed * flop_per_step(work) / flop_rate:.0%}"
    is_compiled = work.env_id == "CartPole-v1" and "Rejax" in work.peers
    stepping = "" if is_compiled else f"{speed / (CORES * environment_rate(work)):.0%}"
    return [products, stepping]


def compare(names: list[str], arguments: argparse.Namespace, flop_rate: float) -> None:
    """Time a workload and its variants in turn with their peer, and print their rows."""
    ours: dict[str, dict[str, list[Timing]]] = {name: defaultdict(list) for name in names}
    theirs = []
    running = None
    for _ in range(arguments.pairs):
        # Rollcast goes first, so that its memory is once measured with no peer to share pages.
        for name in names:
            for title, timing in time_layouts(name, arguments).items():
                ours[name][title].append(timing)
        if running:
            seconds = _PEER_SHARE_OF_TURN * arguments.scale * WORKLOADS[names[0]].seconds
            timing = running.take_turn(seconds)
            print(f"{names[0]}: {running.peer}: {timing.speed:,.0f}", file=sys.stderr)
        else:
            running, timing = start_best_peer(names[0], arguments)
        theirs.append(timing)
        for name in names:
            for timings in ours[name].values():
                check_same_work(name, timings[-1], timing)
    running.close()

    for name in names:
        work = WORKLOADS[name]
        default = ours[name]["Default"]
        cells = [ratio_cell(ours[name][title], theirs) for title in columns(arguments)]
        if work.variant_of:
            pairs = zip(default, ours[work.variant_of]["Default"], strict=True)
            share = median(variant.speed / plain.speed for variant, plain in pairs)
            cells[0] += f", {share:.0%} of `{work.variant_of}`"
        peer = f"{running.peer}: {median(timing.speed for timing in theirs):,.0f}"
        limits = limit_cells(work, median(timing.speed for timing in default), flop_rate)
        peaks = (max(timing.megabytes for timing in side) for side in (theirs, default))
        table_row(f"`{name}`", peer, *cells, *limits, " / ".join(f"{mb:,.0f}" for mb in peaks))


def columns(arguments: argparse.Namespace) -> list[str]:
    return ["Default", "Served", *(["Before"] if arguments.before else [])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"all of {', '.join(WORKLOADS)} by default")
    parser.add_argument("--pairs", type=int, default=3, help="turns that each side takes (3)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each turn's length")
    parser.add_argument("--before", metavar="PYTHON", help="also time the Rollcast of this Python")
    parser.add_argument(
        "--all-peers", action="store_true", help="try the slower peers too, and choose afresh"
    )
    parser.add_argument(
        "--peers",
        type=lambda text: Path(text).resolve(),
        default=os.environ.get("ROLLCAST_PEERS", str(Path(__file__).parents[1] / ".tools/peers")),
        help="the folder for the peers' environments ($ROLLCAST_PEERS, or .tools/peers)",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    if arguments.pairs < 1 or arguments.scale <= 0:
        parser.error("--pairs and --scale must be above 0")
    families: dict[str, list[str]] = {}
    for name in arguments.workloads or WORKLOADS:
        plain = WORKLOADS[name].variant_of or name
        family = families.setdefault(plain, [plain])
        if name not in family:
            family.append(name)

    flop_rate = product_rate()
    print(f"Matrix products reach {flop_rate / 1e9:.0f} GFLOP/s on {CORES} cores.\n")
    limits = "Of the product rate", "Of the environments' rate"
    table_row("Workload", "Best peer", *columns(arguments), *limits, "Peak MB, peer / Rollcast")
    table_row("---", *["--:"] * (4 + len(columns(arguments))))
    for names in families.values():
        compare(names, arguments, flop_rate)


if __name__ == "__main__":
    main()
