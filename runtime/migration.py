"""Brings what a run stored in format 1 up to format 2, in memory. The files are never rewritten.

A key that is added to the settings goes here too, with the value that does what older runs did.
"""

import re
from typing import Any

import numpy as np

FORMAT = 2
"""The format version of a run's folder and of its checkpoints."""
_LOGGED_ERROR = re.compile(r"(?ms)^\S+ \S+ Failed in [^\n]*\n\S+ \S+ (.*?)\n\S+ \S+ The run is in ")
_ADDED_KEYS: dict[str, dict[str, Any]] = {
    "environment": {
        "state": False,
        "recovery_steps": 30_000,
        "keep_normalizers": True,
        "fully_observed": False,
    },
    "testing": {"search": 0},
    "layout": {"acts_at": "auto", "rollouts": "auto"},
    "agent": {
        "max_set_size": None,
        "points_at": None,
        "teams": {},
        "frozen": {},
        "self_play": {"pool": 0, "every_steps": 50_000, "against_past": 0.5},
    },
}
_ADDED_AGENT_KEYS: dict[str, dict[str, Any]] = {
    "rescale_observations": {
        "optimizer_epsilon": 1e-5,
        "weight_decay": None,
        "network_lr": {},
        "policy_keys": [],
        "critic_keys": [],
        "layer_norm": False,
        "cnn": "nature",
        "small_cnn": False,
        "set_width": 32,
        "set_layers": 2,
        "save_frozen": False,
        "fused": True,
    },
    "center_images": {"entropy_coef_schedule": "constant", "initial_std": 1.0, "info_keys": []},
    "fanout": {
        "random_warmup": True,
        "info_keys": [],
        "normalize_observations": False,
        "normalize_rewards": False,
        "hindsight": None,
        "hindsight_goals": 4,
        "recurrent": None,
        "recurrent_size": 64,
        "sequence_length": 16,
        "burn_in": 4,
    },
    "recurrent_size": {"attention_window": 16, "attention_layers": 1},
    "noise_decay": {"critic_warmup_steps": 0, "noise_start": "stationary"},
}
"""Each agent family's added keys, under a key that identifies the family without its class."""


def migrated_config(document: dict[str, Any]) -> dict[str, Any]:
    """Return a `config.yaml`'s settings in today's format. Validation names any broken section."""
    settings = {key: x for key, x in document.items() if key != "format"}
    sections = (settings.get(name) for name in ("environment", "agent", "training"))
    if document["format"] > 1 or not all(isinstance(x, dict) for x in sections):
        return settings
    settings = {"callbacks": [], "trackers": []} | settings
    for name, added in _ADDED_KEYS.items():
        if isinstance(section := settings.get(name), dict):
            settings[name] = added | section
    for mark, added in _ADDED_AGENT_KEYS.items():
        if mark in settings["agent"]:
            settings["agent"] = added | settings["agent"]
    length = settings["agent"].get("schedule_steps")
    follows = length is not None and length == settings["training"].get("steps")
    return settings | {"training": {"stretch_schedules": follows} | settings["training"]}


def predates_defaults(document: dict[str, Any]) -> bool:
    """Return whether a `config.yaml` is from before agents had defaults by kind of environment."""
    return document["format"] == 1 and "teams" not in document.get("agent", {})


def logged_error(log: str) -> str:
    """Return the last error in a `train.log`, for a run that has no `events.jsonl`."""
    return "".join(_LOGGED_ERROR.findall(log)[-1:])


def migrated_checkpoint(document: dict[str, Any]) -> dict[str, Any]:
    """Return a `checkpoint.json` with defaults for the fields that format 1 lacks."""
    added: dict[str, Any] = {"exact": None, "next_trial": 0, "layout": {}}
    return added | document if document["format"] == 1 else document


def migrated_arrays(
    stored: dict[str, np.ndarray], built_buffers: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Convert a policy's or learner's arrays from format 1. Missing buffers are `built_buffers`."""
    stored = {name: x for name, x in stored.items() if not name.startswith("pool.return_moments")}
    scalers = (name for name in stored if name.startswith("return_moments"))
    peaks = {name.replace("moments", "peak", 1): np.zeros(1) for name in scalers}
    has_buffers = any(name.startswith("buffers.") for name in stored)
    return stored | peaks | ({} if has_buffers else built_buffers)
