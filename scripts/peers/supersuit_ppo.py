"""Trains `spread` with Stable-Baselines3 through SuperSuit, with the settings of Rollcast's preset.

usage: python -m peers.supersuit_ppo GAME_STEPS SEED PROCESSES THREADS
It prints its game steps a second after the first round, and its mean return in 100 test games.
"""

import json
import sys
import time

import numpy as np
import supersuit
import torch
from mpe2 import simple_spread_v4
from pettingzoo.utils.conversions import aec_to_parallel
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecNormalize

from rollcast.experiments.config.resolve import resolve

PLAYERS = 3


class RoundTimes(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.starts: list[float] = []

    def _on_rollout_start(self) -> None:
        self.starts.append(time.perf_counter())

    def _on_step(self) -> bool:
        return True


def test_return(model: PPO, normalizer: VecNormalize) -> float:
    env = simple_spread_v4.parallel_env()
    total = 0.0
    for game in range(100):
        seen, _ = env.reset(seed=game)
        while env.agents:
            batch = normalizer.normalize_obs(np.array(list(seen.values())))
            actions, _ = model.predict(batch, deterministic=True)
            seen, rewards, *_ = env.step(dict(zip(seen, actions.tolist(), strict=True)))
            total += sum(rewards.values())
    return total / (100 * PLAYERS)


def main(steps: int, seed: int, processes: int, threads: int) -> None:
    torch.set_num_threads(threads)
    config = resolve({"environment": "spread"})
    agent = config.agent
    count = config.environment.count
    players = supersuit.pettingzoo_env_to_vec_env_v1(aec_to_parallel(simple_spread_v4.raw_env()))
    games = supersuit.concat_vec_envs_v1(players, count, processes, "stable_baselines3")
    games.venv.reset(seed=seed)  # PPO's own `seed` needs a method that SuperSuit lacks
    torch.manual_seed(seed)
    np.random.seed(seed)
    env = VecNormalize(games, gamma=agent.gamma)
    model = PPO(
        "MlpPolicy",
        env,
        learning_rate=lambda left: agent.lr * left,
        n_steps=agent.unroll,
        batch_size=agent.minibatch,
        n_epochs=agent.epochs,
        gamma=agent.gamma,
        gae_lambda=agent.gae_lambda,
        ent_coef=agent.entropy_coef,
        device="cpu",
    )
    times = RoundTimes()
    model.learn(steps * PLAYERS, times)
    speed = (len(times.starts) - 1) * count * agent.unroll / (time.perf_counter() - times.starts[1])
    env.close()
    print(json.dumps({"speed": speed, "return": test_return(model, env)}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
