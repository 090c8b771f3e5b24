"""Stable-Baselines3's names for Rollcast's settings, and its defaults for each algorithm."""

from typing import Any

RENAMED = {
    "n_envs": "environment.count",
    "n_timesteps": "training.steps",
    "total_timesteps": "training.steps",
    "n_steps": "agent.unroll",
    "batch_size": "agent.minibatch",
    "n_epochs": "agent.epochs",
    "learning_rate": "agent.lr",
    "clip_range": "agent.clip",
    "ent_coef": "agent.entropy_coef",
    "vf_coef": "agent.value_coef",
    "rms_prop_eps": "agent.optimizer_epsilon",
    "learning_starts": "agent.warmup_steps",
    "exploration_final_eps": "agent.final_epsilon",
    "target_policy_noise": "agent.target_noise",
    "top_quantiles_to_drop_per_net": "agent.dropped_quantiles",
    "n_quantiles": "agent.quantiles",
    "n_critics": "agent.critics",
    "n_sampled_goal": "agent.hindsight_goals",
    "goal_selection_strategy": "agent.hindsight",
    "lstm_hidden_size": "agent.recurrent_size",
    "norm_obs": "agent.normalize_observations",
    "norm_reward": "agent.normalize_rewards",
    "env_kwargs": "environment.kwargs",
}
"""Rollcast's key for each of Stable-Baselines3's settings that means just the same."""
_ALIKE = {
    "net_arch": "agent.hidden",
    "policy_kwargs": "agent.hidden and agent.activation",
    "activation_fn": "agent.activation",
    "log_std_init": "agent.initial_std, which is not a logarithm",
    "train_freq": "agent.unroll",
    "gradient_steps": "agent.updates_per_step, for each environment step",
    "target_update_interval": "agent.target_every, which counts updates",
    "normalize": "agent.normalize_observations and agent.normalize_rewards",
    "use_rms_prop": "agent.optimizer",
    "action_noise": "agent.noise and agent.noise_std",
    "noise_type": "agent.noise",
    "env_wrapper": "environment.wrappers",
    "device": "layout.learning",
    "tensorboard_log": "run_dir",
}
_FOR_SOME_AGENTS = {"ent_coef": "agent.temperature", "n_steps": "agent.n_step"}
"""The names that mean another key in agents that have it: SAC's and the replay agents'."""

_ON_POLICY = {"gamma": 0.99, "ent_coef": 0.0, "vf_coef": 0.5, "max_grad_norm": 0.5}
_REPLAY = {
    "gamma": 0.99,
    "buffer_size": 1_000_000,
    "learning_starts": 100,
    "gradient_steps": 1,
    "n_steps": 1,
}
_CONTINUOUS = _REPLAY | {"batch_size": 256, "train_freq": 1, "tau": 0.005, "max_grad_norm": None}
_SAC = _CONTINUOUS | {"learning_rate": 3e-4, "ent_coef": "auto"}
_PPO = _ON_POLICY | {
    "learning_rate": 3e-4,
    "n_steps": 2048,
    "batch_size": 64,
    "n_epochs": 10,
    "gae_lambda": 0.95,
    "clip_range": 0.2,
}
RECURRENT_DEFAULTS = {"n_steps": 128, "batch_size": 128}
DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": _PPO,
    "a2c": _ON_POLICY | {"learning_rate": 7e-4, "n_steps": 5, "gae_lambda": 1.0},
    "dqn": _REPLAY
    | {
        "learning_rate": 1e-4,
        "batch_size": 32,
        "train_freq": 4,
        "target_update_interval": 10_000,
        "exploration_fraction": 0.1,
        "exploration_final_eps": 0.05,
        "max_grad_norm": 10,
    },
    "ddpg": _CONTINUOUS | {"learning_rate": 1e-3},
    "td3": _CONTINUOUS | {"learning_rate": 1e-3},
    "sac": _SAC,
    "tqc": _SAC,
    "crossq": _SAC | {"learning_rate": 1e-3, "policy_delay": 3},
}


def rollcast_name(name: str, keys: list[str]) -> str | None:
    """Return Rollcast's key for one of Stable-Baselines3's names. `keys` are those of the run."""
    if _FOR_SOME_AGENTS.get(name) in keys:
        return _FOR_SOME_AGENTS[name]
    return RENAMED.get(name) or _ALIKE.get(name)
