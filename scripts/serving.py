"""Times `RemoteVectorEnv` and a local vector environment in turn. Use an otherwise idle machine."""

import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from operator import truediv
from statistics import median, quantiles

import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import VectorEnv
from support.runs import served, table_row

from rollcast.runtime.machine import usable_cores

TURNS = 21
TURN_S = 0.4
CHECKED_ENVS = ["Taxi-v4", "CartPole-v1", "Pendulum-v1", "Blackjack-v1"]


def speed(env: VectorEnv) -> float:
    choices = env.single_action_space.n
    actions = np.random.default_rng(0).integers(choices, size=(1000, env.num_envs))
    steps = 0
    started = time.perf_counter()
    while (seconds := time.perf_counter() - started) < TURN_S:
        env.step(actions[steps % len(actions)])
        steps += 1
    return steps * env.num_envs / seconds


def compare(title: str, make_local: Callable[[], VectorEnv], *words: str) -> None:
    local_speeds = []
    remote_speeds = []
    with closing(make_local()) as local, served(*words) as remote:
        local.reset(seed=0)
        remote.reset(seed=0)
        for _ in range(TURNS):
            local_speeds.append(speed(local))
            remote_speeds.append(speed(remote))
    low, ratio, high = quantiles(map(truediv, remote_speeds, local_speeds))
    medians = f"{median(local_speeds):,.0f}", f"{median(remote_speeds):,.0f}"
    table_row(title, *medians, f"{ratio:.2f}x", f"{low:.2f} to {high:.2f}")


def matches_local(env_id: str) -> bool:
    """Return whether 500 random steps give the same results served as they do locally."""
    with (
        closing(gym.make_vec(env_id, 4, "sync")) as local,
        served(env_id, "--envs=4", "--vectorize=scalar") as remote,
    ):
        local.action_space.seed(0)
        pairs = [(local.reset(seed=0)[:1], remote.reset(seed=0)[:1])]
        for _ in range(500):
            action = local.action_space.sample()
            pairs.append((local.step(action)[:4], remote.step(action)[:4]))
    return all(np.array_equal(*both) for pair in pairs for both in zip(*pair, strict=True))


def main() -> None:
    table_row("Environments, and the peer", "Peer", "Served", "Ratio", "Middle half of the turns")
    table_row("---", "--:", "--:", "--:", "--:")
    make_cartpoles = partial(gym.make_vec, "CartPole-v1", 64, "async")
    scalar = "CartPole-v1", "--envs=64", "--vectorize=scalar"
    compare("64 scalar CartPoles, `AsyncVectorEnv`", make_cartpoles, *scalar)
    cores = len(usable_cores())
    for count in (8, 32, 128):
        make_pongs = partial(AtariVectorEnv, "pong", count, num_threads=cores)
        threaded = "pong", f"--envs={count}", "--workers=1", f"--kwarg=num_threads={cores}"
        compare(f"{count} Pongs, ale-py's in this process", make_pongs, *threaded)
    if differing := [env_id for env_id in CHECKED_ENVS if not matches_local(env_id)]:
        sys.exit(f"FAIL: served trajectories differ for {', '.join(differing)}")
    print(f"\nServed trajectories equal the local ones for {', '.join(CHECKED_ENVS)}.")


if __name__ == "__main__":
    main()
