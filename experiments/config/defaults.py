"""Fills in the agent's settings that depend on the environment's spaces, or on `init_from`.

They fill only keys that nothing else has set. A stored run has every key, so it keeps its own.
"""

import inspect
import math
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from gymnasium import spaces

from rollcast.agents.bases.registry import is_same_agent
from rollcast.agents.common.settings import NeuralConfig
from rollcast.agents.networks.features import with_only_keys
from rollcast.agents.networks.images import Image, image_in
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.config.presets import tuning_for
from rollcast.experiments.config.resolve import is_resumed, tuned_agent_keys
from rollcast.experiments.config.schema import Config
from rollcast.experiments.run_folder import RunFolder
from rollcast.proto.description import Description
from rollcast.proto.spaces import leaf_index_of
from rollcast.runtime.config import updated

_NETWORK_KEYS = (
    *("hidden", "activation", "bias", "layer_norm", "cnn", "small_cnn"),
    *("network", "network_kwargs", "policy_keys", "points_at", "set_width", "set_layers"),
    *("rescale_observations", "normalize_observations", "center_images", "normalize_rewards"),
)
"""The settings that two agents must share, for a network of one to work in the other."""
_SAME_AGENT_KEYS = (
    *("dueling", "recurrent", "recurrent_size", "critic_hidden", "critic_keys"),
    *("attention_window", "attention_layers", "rescale_actions"),
    *("embedding_size", "critic_activation", "assessment_episodes"),
    *("critics", "quantiles", "distributional", "atoms", "min_return", "max_return", "noisy"),
)
_MANY_ENVS = 128
_MAX_HISTORY_NUMBERS = 1 << 22
_AFTER_CLONING = {"random_warmup": False, "critic_warmup_steps": 5000, "temperature": 0.05}
"""The settings that keep new critics, or a large entropy bonus, from undoing a cloned actor."""
_AFTER_SCALED_REWARDS = {"temperature": 0.001}


class ChosenDefaults(NamedTuple):
    config: Config
    text: str = ""
    """What was chosen and why, for the run's first lines."""


def with_defaults(config: Config, settings: Settings, description: Description) -> ChosenDefaults:
    """Fill in the defaults for this kind of environment. `config` was resolved from `settings`."""
    if is_resumed(settings):
        return ChosenDefaults(config)
    if description.batch and "environment.recovery_steps" not in settings:
        config = _with_short_history(config, description)
    if not isinstance(config.agent, NeuralConfig):
        return ChosenDefaults(config)
    if description.roles:  # every team has the same settings
        description = description.roles[0].description
    description = with_only_keys(description, config.agent, "policy_keys")
    observations, actions = kind_of(description)
    source = RunFolder.find_one(config.init_from).read_config()["agent"] if config.init_from else {}
    tuned = tuned_agent_keys(settings, description.name)
    by_kind = {} if tuned else _by_kind(config.agent.name, observations, actions)
    if not tuned and any(x.is_small for x in _images(description)):
        by_kind = {"small_cnn": True} | by_kind
    if not tuned and description.batch and config.partition.count >= _MANY_ENVS:
        by_kind |= _for_many_envs(config, settings)
    by_kind = {key: x for key, x in by_kind.items() if key not in _declared_by_user(config)}
    inherited = _from_source(config, source) if source else {}
    typed = {key.split(".")[1] for key in settings if key.startswith("agent.")}
    candidates = {key: x for key, x in (by_kind | inherited).items() if key not in typed}
    agent = updated(config.agent, **candidates)
    changed = [key for key in candidates if getattr(agent, key) != getattr(config.agent, key)]
    parts = []
    for reason, keys in {
        f"for {observations} and {actions} actions": [
            key for key in changed if key not in inherited
        ],
        "for init_from": [key for key in changed if key in inherited],
    }.items():
        if keys:
            parts.append(f"{reason}: {' '.join(_as_typed(key, candidates[key]) for key in keys)}")
    return ChosenDefaults(updated(config, agent=agent), "; ".join(parts))


def _with_short_history(config: Config, description: Description) -> Config:
    """Bound the actions that a large group keeps for recovery, in memory and in checkpoints."""
    per_env = sum(math.prod(leaf.shape) for leaf in description.action_leaves)
    most = max(1, _MAX_HISTORY_NUMBERS // (config.partition.group_size * per_env))
    steps = min(config.environment.recovery_steps, most)
    return updated(config, environment=updated(config.environment, recovery_steps=steps))


def _for_many_envs(config: Config, settings: Settings) -> dict[str, Any]:
    """Return short rollouts and four large minibatches, as rsl_rl trains with."""
    unroll = config.agent.unroll if "agent.unroll" in settings else 24
    minibatch = config.partition.count * math.ceil(unroll / 4)
    keys = {"unroll": unroll, "minibatch": minibatch, "epochs": 5, "lr": 1e-3}
    by_agent = {name: {"agent": keys} for name in ("ppo", "distill")}
    return tuning_for(config.agent.name, by_agent).get("agent", {})


def kind_of(description: Description) -> tuple[str, str]:
    """Return the kinds of observations and of actions, as `defaults.yaml` names them."""
    images = _images(description)
    if images:
        observations = "small images" if all(x.is_small for x in images) else "large images"
    elif any(isinstance(leaf, spaces.Box) for leaf in description.observation_leaves):
        observations = "vectors"
    else:
        observations = "categories"
    has_box = any(isinstance(leaf, spaces.Box) for leaf in description.action_leaves)
    return observations, "continuous" if has_box else "discrete"


def _images(description: Description) -> list[Image]:
    """Return the observation's images, which never include sets, action features or the mask."""
    features = leaf_index_of(description.observation_space, "action_features")
    others = [description.mask_leaf, features]
    others += [leaf for one in description.sets for leaf in one.elements]
    leaves = (x for index, x in enumerate(description.observation_leaves) if index not in others)
    return [image for leaf in leaves if (image := image_in(leaf, small_too=True))]


@cache
def _entries() -> list[dict[str, Any]]:
    return yaml.load(Path(__file__).with_name("defaults.yaml").read_bytes(), yaml.CSafeLoader)


def _by_kind(agent: str, observations: str, actions: str) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    for entry in _entries():
        if observations in entry["observations"] and entry.get("actions", actions) == actions:
            by_agent = {name: {"agent": keys} for name, keys in entry["agents"].items()}
            chosen |= tuning_for(agent, by_agent).get("agent", {})
    return chosen


def _declared_by_user(config: Config) -> set[str]:
    """Return the keys whose defaults a user's own `Config` declares, even with the usual value."""
    own = (x for x in type(config.agent).__mro__ if not x.__module__.startswith("rollcast."))
    return {key for x in own for key in inspect.get_annotations(x)}


def _from_source(config: Config, source: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that `init_from`'s weights need, to fit and to survive training."""
    fields = type(config.agent).model_fields
    keys: tuple[str, ...] = _NETWORK_KEYS
    spared = {}
    if is_same_agent(source["name"], config.agent.name):
        keys += _SAME_AGENT_KEYS
    elif "critic_warmup_steps" in fields and "dataset" in source:
        after = _AFTER_CLONING | (_AFTER_SCALED_REWARDS if source.get("normalize_rewards") else {})
        spared = {key: x for key, x in after.items() if key in fields}
    known = {"center_images": False} | source
    return spared | {key: known[key] for key in keys if key in known and key in fields}


def _as_typed(key: str, value: Any) -> str:
    text = yaml.safe_dump([value], default_flow_style=True, width=1 << 20).strip()[1:-1]
    return f"{key}={text.replace(', ', ',')}"
