"""A program that calls Rollcast, and fails if a call leaves its process changed.

Its arguments are an env server's address, and the overrides of a run whose summary it prints.
"""

import ctypes
import gc
import json
import logging
import os
import random
import resource
import signal
import sys
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import scipy.linalg  # noqa: F401 - it has a BLAS of its own, which Numba uses
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from rollcast.envserver import RemoteEnv, RemoteVectorEnv
from rollcast.experiments import RollcastError, load_policy, train

ROOT = Path(__file__).parents[2]
RESIDUAL = f"agent.network={ROOT}/examples/own_network.py:Residual"
SHORT = {"training.steps": 16, "agent.unroll": 8, "environment.count": 2}


class Noise(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(36, 36, 1), dtype=np.uint8), {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


class SpiedLibrary(ctypes.CDLL):
    """Counts uses of `mallopt`, whose settings cannot be read back."""

    mallopt_uses = 0

    def __getitem__(self, name):
        SpiedLibrary.mallopt_uses += name == "mallopt"
        return super().__getitem__(name)


def snapshot():
    root = logging.getLogger()
    return {
        "thread pools": {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()},
        "torch's threads": torch.get_num_threads(),
        "threads": threading.enumerate(),
        "mallopt": SpiedLibrary.mallopt_uses,
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "open files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "scheduling": (os.sched_getscheduler(0), os.sched_getaffinity(0)),
        "signals": list(map(signal.getsignal, signal.valid_signals())),
        "hooks": (sys.excepthook, sys.unraisablehook, sys.stdout, sys.stderr),
        "variables": dict(os.environ),
        "folders": (Path.cwd(), list(sys.path)),
        "logging": (root.level, [(handler, handler.stream) for handler in root.handlers]),
        "random": random.getstate(),
        "NumPy's generator": np.random.get_bit_generator().state["state"]["key"].tolist(),
        "NumPy's position": np.random.get_bit_generator().state["state"]["pos"],
        "torch's generator": torch.get_rng_state().tolist(),
        "NumPy's errors": np.geterr(),
    }


@contextmanager
def unchanged():
    before = snapshot()
    yield
    after = snapshot()
    changed = [name for name in before if before[name] != after[name]]
    assert not changed, {name: f"{before[name]!s:.300} to {after[name]!s:.300}" for name in changed}


def use_a_slurm_that_refuses_jobs():
    for name in ("sbatch", "srun"):
        Path(name).write_text("#!/bin/sh\nexit 1\n")
        Path(name).chmod(0o755)
    os.environ["PATH"] = str(Path.cwd())


def main(address, *overrides):
    ctypes.CDLL = SpiedLibrary
    threadpool_limits(2, "blas")
    torch.set_num_threads(2)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    logging.basicConfig(filename="caller.log")

    for client in (RemoteVectorEnv, RemoteEnv):
        with unchanged(), closing(client(address)) as env:
            env.reset(seed=0)
            env.step(env.action_space.sample())
    with unchanged():
        runs = [train(*overrides)]
    with unchanged():
        runs.append(train(SHORT, "layout.threads=2", environment=Noise))
    for network in ("agent.recurrent=gru", RESIDUAL):
        with unchanged():
            runs.append(train(SHORT, network, executor="debug"))
    with unchanged(), suppress(RollcastError):
        train(SHORT, RESIDUAL, "agent.network_kwargs.depth=1", executor="debug")
    for run in runs:
        with unchanged():
            policy = load_policy(run)
        with unchanged():
            policy.predict(policy.observation_space.sample())
    use_a_slurm_that_refuses_jobs()
    with unchanged(), suppress(RollcastError):
        train(SHORT, executor="slurm")
    print(json.dumps(runs[0].summary))


if __name__ == "__main__":
    main(*sys.argv[1:])
