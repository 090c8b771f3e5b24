"""Times `RemoteVectorEnv` and a local vector environment in turn. Use an otherwise idle machine."""

import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from operator import truediv
from statistics import median

import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import VectorEnv
from support.runs import ROLLCAST, table_row

from rollcast.envserver import RemoteVectorEnv
from rollcast.runtime.machine import usable_cores

TURNS = 7
TURN_S = 2.0
SPACES = ["Taxi-v4", "CartPole-v1", "Pendulum-v1", "Blackjack-v1"]


@contextmanager
def served(*words: str) -> Iterator[RemoteVectorEnv]:
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*ROLLCAST, "envserver", *words], **pipes) as server:
        try:
            found = (re.search(r"Serving \S+ at (\S+) ", line) for line in server.stdout)
            with closing(RemoteVectorEnv(next(filter(None, found))[1])) as env:
                yield env
        finally:
            server.terminate()


def speed(env: VectorEnv) -> float:
    choices = env.single_action_space.n
    actions = np.random.default_rng(0).integers(choices, size=(1000, env.num_envs))
    steps = 0
    started = time.perf_counter()
    while (seconds := time.perf_counter() - started) < TURN_S:
        env.step(actions[steps % len(actions)])
        steps += 1
    return steps * env.num_envs / seconds


def compare(title: str, make_peer: Callable[[], VectorEnv], *words: str) -> None:
    with closing(make_peer()) as peer, served(*words) as ours:
        peer.reset(seed=0), ours.reset(seed=0)
        peers, speeds = zip(*((speed(peer), speed(ours)) for _ in range(TURNS)), strict=True)
    ratio = median(map(truediv, speeds, peers))
    table_row(title, f"{median(peers):,.0f}", f"{median(speeds):,.0f}", f"{ratio:.2f}x")


def is_faithful(env_id: str) -> bool:
    with (
        closing(gym.make_vec(env_id, 4, "sync")) as local,
        served(env_id, "--envs=4", "--vectorize=scalar") as remote,
    ):
        local.action_space.seed(0)
        pairs = [(local.reset(seed=0)[:1], remote.reset(seed=0)[:1])]
        for action in (local.action_space.sample() for _ in range(500)):
            pairs.append((local.step(action)[:4], remote.step(action)[:4]))
    return all(np.array_equal(*both) for pair in pairs for both in zip(*pair, strict=True))


def main() -> None:
    table_row("Environments, and the peer", "Peer", "Served", "Ratio")
    table_row("---", "--:", "--:", "--:")
    poles = partial(gym.make_vec, "CartPole-v1", 64, "async")
    scalar = "CartPole-v1", "--envs=64", "--vectorize=scalar"
    compare("64 scalar CartPoles, `AsyncVectorEnv`", poles, *scalar)
    cores = len(usable_cores())
    for count in (8, 32, 128):
        games = partial(AtariVectorEnv, "pong", count, num_threads=cores)
        threaded = "pong", f"--envs={count}", "--workers=1", f"--kwarg=num_threads={cores}"
        compare(f"{count} Pongs, ale-py's in this process", games, *threaded)
    if differing := [env_id for env_id in SPACES if not is_faithful(env_id)]:
        sys.exit(f"FAIL: served trajectories differ for {', '.join(differing)}")
    print(f"\nServed trajectories equal the local ones for {', '.join(SPACES)}.")


if __name__ == "__main__":
    main()
