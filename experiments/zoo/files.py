"""Finds an environment's entry in a Zoo hyperparameter file, for `--from-zoo`."""

import importlib
import re
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml
from gymnasium.envs.registration import EnvSpec

from rollcast.agents.bases.registry import built_in_parent, find_agent
from rollcast.envserver.envs.atari import is_atari
from rollcast.experiments.config.limits import load_yaml
from rollcast.experiments.config.overrides import Settings
from rollcast.experiments.config.presets import preset_for, preset_layers
from rollcast.experiments.zoo.names import DEFAULTS
from rollcast.experiments.zoo.recipe import Translation
from rollcast.proto.text import printable
from rollcast.runtime.errors import RollcastError, suggest
from rollcast.runtime.user_files import read_text

_MAX_BYTES = 1 << 18
_VERSION = re.compile(r"-v(\d+)$")


def with_zoo_recipe(file: Path, typed: Settings) -> Settings:
    """Return `typed` on top of the file's recipe, and print the entry used and what it loses."""
    entries = _read_entries(file)
    agent = str(typed.get("agent") or typed.get("agent.name") or _agent_of(file))
    parent = built_in_parent(find_agent(agent)) if ":" in agent else None
    algorithm = parent[0] if parent else agent
    if algorithm not in DEFAULTS:
        raise RollcastError(
            f"Cannot read {file} for the agent {agent}. Add agent=NAME, with one of "
            f"{', '.join(DEFAULTS)}."
        )
    env_id = _environment_id(typed)
    game = _atari_game(env_id)
    name = _entry_for(env_id, bool(game), list(entries), file)
    if not isinstance(entry := entries[name], dict):
        raise RollcastError(f"{file}: {name} has no settings below it. Indent them.")
    try:
        fields = find_agent(agent).Config.model_fields
        recipe = Translation(algorithm, fields, {str(k): x for k, x in entry.items()}, game, typed)
    except RollcastError as error:
        raise RollcastError(f"{file}, in {name}: {error}") from None
    note = f"Using {name} of {file}."
    if recipe.differences:
        note += f" Unlike in Stable-Baselines3, {'; '.join(recipe.differences)}."
    if recipe.left_out:
        note += f" Not carried over: {'; '.join(recipe.left_out)}."
    print(printable(note), file=sys.stderr, flush=True)
    named = {} if "agent.name" in typed else {"agent": agent}
    return named | _without_presets_changes(typed) | recipe.settings | typed


def _agent_of(file: Path) -> str:
    """Return the agent that a Zoo file is named for, as in `ppo.yml` and `ppo_lstm.yml`."""
    words = re.split(r"[^a-z0-9]", file.stem.lower())
    return next((word for word in words if word in DEFAULTS), file.stem)


def _read_entries(file: Path) -> dict[str, Any]:
    if file.suffix == ".py":
        raise RollcastError(f"{file} is Python, which is never run. Write its recipe as YAML.")
    text = read_text(file, _MAX_BYTES)
    try:
        document = load_yaml(file, text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise RollcastError(f"{file} is not valid YAML. Put this right: {error}") from None
    if not isinstance(document, dict):
        raise RollcastError(f"{file} must have an entry for each environment, such as CartPole-v1.")
    return {str(name).strip(): entry for name, entry in document.items()}


def _environment_id(typed: Settings) -> str:
    ids = [typed.get("environment.id")]
    if "environment" in typed:
        layers = reversed(list(preset_layers(str(typed["environment"]), "")))
        ids += [layer.get("environment", {}).get("id") for layer in layers]
    if not any(ids):
        raise RollcastError("--from-zoo needs to know the environment. Add environment.id=ID.")
    return str(next(filter(None, ids))).rpartition(":")[2]


def _atari_game(env_id: str) -> EnvSpec | None:
    if env_id not in gym.registry:
        importlib.import_module("ale_py")  # registers the Atari games
    specs = (spec for spec in gym.registry.values() if is_atari(spec))
    return next((x for x in specs if env_id in (x.id, _VERSION.sub("", x.id))), None)


def _without_presets_changes(typed: Settings) -> Settings:
    """Return the settings that undo a preset's wrappers and time limit, which the Zoo lacks."""
    if typed.get("environment.servers"):
        return {}
    preset = typed.get("environment") or preset_for(str(typed["environment.id"]))
    layers = preset_layers(preset and str(preset), "")
    changed = {key for layer in layers for key in layer.get("environment", ())}
    plain: Settings = {"wrappers": [], "max_episode_steps": None}
    return {f"environment.{key}": value for key, value in plain.items() if key in changed}


def _entry_for(env_id: str, is_atari: bool, names: list[str], file: Path) -> str:
    """Return the entry for an id: its own, its nearest version's, or else `atari` or `default`."""

    def version(name: str) -> int:
        return int(match[1]) if (match := _VERSION.search(name)) else 0

    versions = [name for name in names if _VERSION.sub("", name) == _VERSION.sub("", env_id)]
    versions.sort(key=lambda name: abs(version(name) - version(env_id)))
    general = [name for name in ["atari"] * is_atari + ["default"] if name in names]
    if not (found := versions + general):
        raise RollcastError(f"{file} has no entry for {env_id}. {suggest(env_id, names)}")
    return found[0]
