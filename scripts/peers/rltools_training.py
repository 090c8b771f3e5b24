"""Trains one workload with RLtools, which compiles its loop from C++ and steps Python environments.

usage: python -m peers.rltools_training WORKLOAD THREADS
"""

import os
import sys
from functools import partial
from itertools import pairwise
from types import ModuleType

import gymnasium as gym
import numpy as np
import rltools
from peers.turns import Turns
from support.workloads import ENDLESS_STEPS, REPLAY_STEPS, WORKLOADS, Workload


class UnitActions:
    """An environment with actions in [-1, 1], as RLtools needs, at the least cost for a step.

    It has none of Gymnasium's wrappers, since RLtools applies the time limit in `spec` itself.
    """

    def __init__(self, env_id: str) -> None:
        wrapped = gym.make(env_id)
        env = wrapped.unwrapped
        self.spec = wrapped.spec
        self.observation_space = env.observation_space
        self.action_space = gym.spaces.Box(-1, 1, env.action_space.shape)
        self.reset = env.reset
        self._step = env.step
        self._bound = env.action_space.high

    def step(self, action: np.ndarray) -> tuple:
        return self._step(self._bound * action)


def compile_loop(name: str, work: Workload) -> ModuleType:
    (width,) = set(work.hidden)
    options = {
        "env_factory": partial(UnitActions, work.env_id),
        "interface_name": name.replace("-", "_"),
        "enable_evaluation": False,
        "N_ENVIRONMENTS": work.envs,
        "GAMMA": work.gamma,
        "OPTIMIZER_ALPHA": work.lr,
    }
    for network in "ACTOR", "CRITIC":
        options |= {f"{network}_HIDDEN_DIM": width, f"{network}_NUM_LAYERS": len(work.hidden) + 1}
    if work.agent == "sac":
        return rltools.SAC(
            STEP_LIMIT=ENDLESS_STEPS,
            REPLAY_BUFFER_CAP=REPLAY_STEPS,
            ACTOR_BATCH_SIZE=work.minibatch,
            CRITIC_BATCH_SIZE=work.minibatch,
            **options,
        )
    return rltools.PPO(
        TOTAL_STEP_LIMIT=ENDLESS_STEPS,
        ON_POLICY_RUNNER_STEPS_PER_ENV=work.unroll,
        BATCH_SIZE=work.minibatch,
        N_EPOCHS=work.epochs,
        LAMBDA=work.gae_lambda,
        ACTION_ENTROPY_COEFFICIENT=0.0,
        **options,
    )


def count_parameters(work: Workload) -> int:
    """Return the size of the networks that `compile_loop` asks for. RLtools does not report it."""

    def size(inputs: int, outputs: int) -> int:
        return sum((a + 1) * b for a, b in pairwise((inputs, *work.hidden, outputs)))

    (inputs,) = work.observation
    if work.agent == "sac":
        return size(inputs, 2 * work.actions) + 2 * size(inputs + work.actions, 1)
    log_stds = work.actions
    return size(inputs, work.actions) + log_stds + size(inputs, 1)


def main(name: str, threads: str) -> None:
    os.environ["MKL_NUM_THREADS"] = threads  # MKL loads with the compiled loop
    work = WORKLOADS[name]
    state = compile_loop(name, work).State(0)
    # A call is a whole round of PPO, or a step of each environment and one update of SAC.
    is_sac = work.agent == "sac"
    steps_per_call, updates_per_call = (
        (work.envs, 1) if is_sac else (work.round_steps, work.updates)
    )
    for _ in range(work.minibatch + 1 if is_sac else 1):  # SAC first collects a batch
        state.step()
    turns = Turns(count_parameters(work))
    calls = 0
    while turns.between_rounds(calls * steps_per_call, calls * updates_per_call):
        state.step()
        calls += 1


if __name__ == "__main__":
    main(*sys.argv[1:])
