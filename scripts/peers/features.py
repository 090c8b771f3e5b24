"""The peers' and floors' side of the rows in `support/features.py`.

usage: python -m peers.features FUNCTION [ARGUMENTS]
Each function imports only what it needs, since whole commands are timed.
"""

import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

ARM = "Reacher-v5"
ENVS = 8
_CORES = len(os.sched_getaffinity(0))


def ppo(make, width=64, normalize=True, threads=1, **options):
    """Return Stable-Baselines3's PPO with Rollcast's default settings."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(threads)
    env = make_vec_env(make, ENVS, seed=0)
    policy = "MultiInputPolicy" if env.observation_space.shape is None else "MlpPolicy"
    usual = {"n_steps": 128, "batch_size": 256, "policy_kwargs": {"net_arch": [width, width]}}
    return PPO(policy, VecNormalize(env) if normalize else env, device="cpu", **usual | options)


def train(steps, folder, width=64):
    model = ppo(ARM, width).learn(steps)
    model.save(f"{folder}/model")
    model.env.save(f"{folder}/normalizer")


def load(folder):
    """Return the model that `train` saved, and its normalised environments."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    env = VecNormalize.load(f"{folder}/normalizer", make_vec_env(ARM, 10))
    env.training = False
    return PPO.load(f"{folder}/model", device="cpu"), env


def test(episodes, folder):
    from stable_baselines3.common.evaluation import evaluate_policy

    evaluate_policy(*load(folder), episodes)


def export(folder):
    """Write ONNX with torch's older exporter, which is the faster of its two."""
    import torch
    from stable_baselines3 import PPO

    policy = PPO.load(f"{folder}/model", device="cpu").policy
    actor = torch.nn.Sequential(policy.mlp_extractor.policy_net, policy.action_net)
    example = (torch.zeros(2, *policy.observation_space.shape),)
    names = {"input_names": ["observation"], "dynamic_axes": {"observation": [0]}}
    torch.onnx.export(actor, example, f"{folder}/policy.onnx", dynamo=False, **names)


def info(folder):
    """Tabulate and plot each configuration's mean return with pandas."""
    import pandas as pd
    from matplotlib.figure import Figure

    axes = "time/total_timesteps", "time/time_elapsed"
    score = "rollout/ep_rew_mean"
    figure = Figure((11, 4.3), 110, layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for study in sorted(Path(folder).glob("config-*")):
        logs = [pd.read_csv(x, usecols=[*axes, score]) for x in study.glob("*/progress.csv")]
        by_row = pd.concat(logs).groupby(level=0)
        mean = by_row.mean()
        error = 2 * by_row[score].sem()
        print(study.name, mean[score].iloc[-1], error.iloc[-1])
        for panel, axis in zip(panels, axes, strict=True):
            panel.plot(mean[axis], mean[score], label=study.name)
            panel.fill_between(mean[axis], mean[score] - error, mean[score] + error, alpha=0.15)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(f"{folder}/peer.png")


def tune(trials, steps):
    """Search with Optuna, in a forked process for each core."""
    from multiprocessing import get_context

    import optuna
    import stable_baselines3  # noqa: F401 (so that it is imported only once)

    with get_context("fork").Pool(_CORES) as pool:
        study = optuna.create_study(direction="maximize")
        for first in range(0, trials, _CORES):
            asked = [study.ask() for _ in range(min(_CORES, trials - first))]
            rates = [trial.suggest_float("lr", 1e-5, 1e-2, log=True) for trial in asked]
            for trial, score in zip(asked, pool.map(partial(_trial, steps), rates), strict=True):
                study.tell(trial, score)


def _trial(steps, rate):
    episodes = ppo(ARM, learning_rate=rate).learn(steps).ep_info_buffer
    return sum(episode["r"] for episode in episodes) / len(episodes)


def check(keys, steps):
    """Run Gymnasium's checker, and take the random steps that `rollcast check` takes."""
    from gymnasium.utils.env_checker import check_env
    from support.dict_env import Sensors

    env = Sensors(keys)
    check_env(env, skip_render_check=True)
    for step in range(steps):
        observation, _, _, truncated, _ = env.step(env.action_space.sample())
        assert step % 3 or observation in env.observation_space  # in one of its three plays
        if truncated:
            env.reset()


def resume(steps, folder):
    """Load DQN and a replay of `steps` images, go on for a round, and save both.

    Where there is none yet, make one.
    """
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env
    from support.camera_env import Camera

    env = make_vec_env(Camera, ENVS)
    if Path(folder, "model.zip").exists():
        model = DQN.load(f"{folder}/model", env, device="cpu")
        model.load_replay_buffer(f"{folder}/replay")
    else:
        once = {"optimize_memory_usage": True}  # each frame is stored once
        once["replay_buffer_kwargs"] = {"handle_timeout_termination": False}
        model = DQN("CnnPolicy", env, buffer_size=steps, learning_starts=10**9, **once)
        model.replay_buffer.observations[:] = env.observation_space.sample().transpose(2, 0, 1)
        model.replay_buffer.full = True
    model.learn(4 * ENVS, reset_num_timesteps=False).save(f"{folder}/model")
    model.save_replay_buffer(f"{folder}/replay")


def game(steps):
    """Import torch, as any trainer must, and step the game with random actions."""
    import random

    import torch  # noqa: F401
    from mpe2 import simple_tag_v4

    env = simple_tag_v4.parallel_env()
    env.reset(seed=0)
    for _ in range(steps):
        env.step({player: random.randrange(5) for player in env.agents})
        if not env.agents:
            env.reset()


def hindsight(steps):
    import torch
    from stable_baselines3 import SAC, HerReplayBuffer
    from stable_baselines3.common.env_util import make_vec_env

    from rollcast.envserver.envs.packages import register_package_of

    register_package_of("FetchPush-v4")
    torch.set_num_threads(_CORES)
    env = make_vec_env("FetchPush-v4", ENVS)
    options = {"learning_starts": 512, "train_freq": 4, "gradient_steps": 2, "device": "cpu"}
    SAC("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, **options).learn(steps)


def dicts(keys, steps):
    from support.dict_env import Sensors

    ppo(partial(Sensors, keys)).learn(steps)


def impala(steps):
    import torch
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from support.camera_env import Camera

    from rollcast.agents.networks.residual import RESIDUAL_WIDTH, residual_network

    class Residual(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, RESIDUAL_WIDTH)
            self.layers = residual_network(space.shape)

        def forward(self, images):  # torch's convolutions are fastest with channels last
            return self.layers(images.contiguous(memory_format=torch.channels_last))

    network = {"features_extractor_class": Residual, "net_arch": []}
    options = {"n_steps": 16, "batch_size": 64, "n_epochs": 4, "policy_kwargs": network}
    model = ppo(Camera, normalize=False, threads=_CORES, **options)
    model.policy.to(memory_format=torch.channels_last)
    model.learn(steps)


def _number_or_text(word):
    with suppress(ValueError):
        return int(word)
    return word


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(_number_or_text, sys.argv[2:]))
