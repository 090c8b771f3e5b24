"""Trains Stable-Baselines3's PPO by the Zoo's CartPole recipe, to a mean of 475 over 100 episodes.

usage: zoo.py SEED THREADS
"""

import sys
from statistics import fmean

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env


class UntilSolved(BaseCallback):
    def _on_step(self) -> bool:
        latest = self.model.ep_info_buffer
        return len(latest) < 100 or fmean(episode["r"] for episode in latest) < 475


seed, threads = map(int, sys.argv[1:])
torch.set_num_threads(threads)
recipe = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
schedules = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
env = make_vec_env("CartPole-v1", 8, seed)
PPO("MlpPolicy", env, seed=seed, device="cpu", **recipe, **schedules).learn(100_000, UntilSolved())
