"""Trains one workload with Stable-Baselines3, and prints its steps per second.

usage: peer.py WORKLOAD THREADS dummy|subprocess [ROUNDS]
"""

import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack
from workloads import WORKLOADS


class Stopwatch(BaseCallback):
    """Times what Rollcast's summary does: from the end of the first update to that of the last."""

    def __init__(self) -> None:
        super().__init__()
        self.marks: list[tuple[int, float]] = []

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        self.marks.append((self.model.num_timesteps, time.perf_counter()))

    _on_training_end = _on_rollout_start

    @property
    def steps_per_second(self) -> float:
        (first_steps, first_time), (last_steps, last_time) = self.marks[1], self.marks[-1]
        return (last_steps - first_steps) / (last_time - first_time)


def main(name: str, threads: str, vector: str, rounds: str = "") -> None:
    work = WORKLOADS[name]
    work = work._replace(rounds=int(rounds or work.rounds))
    torch.set_num_threads(int(threads))
    kind = {"dummy": DummyVecEnv, "subprocess": SubprocVecEnv}[vector]
    if work.preset == "pong":
        games = make_atari_env(f"ale_py:{work.env_id}", work.envs, seed=0, vec_env_cls=kind)
        policy, env = "CnnPolicy", VecFrameStack(games, 4)
    else:
        policy, env = "MlpPolicy", make_vec_env(work.env_id, work.envs, seed=0, vec_env_cls=kind)
    sizes = {"n_steps": work.unroll, "batch_size": work.minibatch, "n_epochs": work.epochs}
    stopwatch = Stopwatch()
    PPO(policy, env, device="cpu", seed=0, **sizes).learn(work.steps, stopwatch)
    env.close()
    print(stopwatch.steps_per_second)


if __name__ == "__main__":
    main(*sys.argv[1:])
