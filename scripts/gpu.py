"""Runs the CUDA tests, and then times workloads on the GPU, on the CPU and in Stable-Baselines3.

The tests check that graphs learn what the CPU does and repeat bit for bit, a debug run's threads,
and with two GPUs, NCCL. It ends within ten minutes: the tests get at most four, and no new turn
starts after nine.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import closing
from statistics import median

from benchmark import ROOT, check_same_work, time_rollcast
from peers.launch import Peer, RunningPeer
from support.runs import table_row
from support.workloads import WORKLOADS

from rollcast.accel.backend import DeviceError
from rollcast.accel.devices import choose_device
from rollcast.runtime.machine import usable_cores

_ROWS = "pong-ppo", "cheetah-sac", "cartpole-ppo", "cartpole-dqn", "camera-ppo"
_TESTS_S = 240
_LAST_TURN_S = 540
_TURN_S = 5
_PEER_THREADS = 4


def run_tests() -> bool:
    """Return whether the tests that need a GPU passed."""
    options = "--numprocesses=4", "--timeout=120", "-q", "-k", "cuda", "tests/accel", "tests/deploy"
    with subprocess.Popen([sys.executable, "-m", "pytest", *options], cwd=ROOT) as tests:
        try:
            return tests.wait(_TESTS_S) == 0
        except subprocess.TimeoutExpired:
            print(f"The tests took over {_TESTS_S} s, and were stopped.", file=sys.stderr)
            tests.terminate()
            return False


def time_row(name: str, device: str, pairs: int, deadline: float) -> None:
    work = WORKLOADS[name]._replace(seconds=_TURN_S)
    # A small dense policy acts on the CPU sooner than its inputs reach a GPU.
    acting = device if work.has_pixels else "cpu"
    layouts = [
        ("layout.learning=cpu", "layout.inference=cpu"),
        (f"layout.learning={device}", f"layout.inference={acting}"),
    ]
    vector = "subprocess" if work.is_emulated else "dummy"
    peer = Peer("Stable-Baselines3", min(_PEER_THREADS, len(usable_cores())), vector, device)
    turns = []
    with closing(RunningPeer(peer, name, ROOT / ".tools/peers")) as running:
        while len(turns) < pairs and (not turns or time.monotonic() < deadline):
            theirs = running.take_turn(_TURN_S / 2)
            on_cpu, on_gpu = (time_rollcast(work, sys.executable, *x)[0] for x in layouts)
            check_same_work(work, on_gpu, theirs)
            turns.append((on_gpu.speed, on_cpu.speed, theirs.speed))
    speeds = [f"{median(side):,.0f}" for side in zip(*turns, strict=True)]
    ratios = [f"{median(turn[0] / turn[other] for turn in turns):.2f}x" for other in (1, 2)]
    table_row(f"`{name}`", *speeds, *ratios, len(turns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", default=_ROWS, help=f"{', '.join(_ROWS)} by default")
    add("--device", default="cuda", help="cuda:N, or cpu to try this script without a GPU")
    add("--pairs", type=int, default=3, help="the most turns that each side takes (3)")
    add("--no-tests", action="store_true", help="only time the workloads")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(WORKLOADS):
        parser.error(f"no row {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    end = time.monotonic() + _LAST_TURN_S
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    try:
        device = choose_device(options.device, heavy=True)
    except DeviceError as error:
        sys.exit(f"error: {error}")
    has_passed = options.no_tests or run_tests()
    columns = device, "CPU", f"Stable-Baselines3 on {device}", "Over CPU", "Over the peer", "Pairs"
    table_row("Steps per second", *columns)
    table_row("---", *["--:"] * len(columns))
    for number, name in enumerate(options.rows):
        now = time.monotonic()
        if now >= end:
            table_row(f"`{name}`", "no time left")
            continue
        share = (end - now) / (len(options.rows) - number)
        time_row(name, device, options.pairs, now + share / 2)
    sys.exit(0 if has_passed else "The CUDA tests failed.")


if __name__ == "__main__":
    main()
