"""The environment presets that ship with Rollcast, each with its tuning for some agents."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from rollcast.agents.bases.registry import built_in_parent, find_agent
from rollcast.runtime.errors import RollcastError, suggest

DEFAULT_AGENT = "ppo"
DEFAULT_ENVIRONMENT = "cartpole"


@cache
def presets() -> dict[str, dict[str, Any]]:
    """Return the presets by name.

    A preset has `common` settings, and may have settings for each of some `agents`, the name of a
    preset that it `extends`, and a `family` of id patterns that it also suits.
    """
    paths = sorted(Path(__file__).with_name("tuned").glob("*.yaml"))
    return {path.stem: yaml.load(path.read_bytes(), yaml.CSafeLoader) for path in paths}


def preset_for(env_id: str) -> str | None:
    """Return the preset that has this id, or else the one with the longest matching pattern."""
    matches = []
    for name, preset in presets().items():
        if preset["common"].get("environment", {}).get("id") == env_id:
            return name
        matches += [(len(p), name) for p in preset.get("family", ()) if fnmatchcase(env_id, p)]
    return max(matches)[1] if matches else None


def preset_layers(name: str | None, agent: str) -> Iterator[dict[str, Any]]:
    """Yield a preset's settings for an agent, as nested layers. Later layers take precedence."""
    if name is None:
        return
    if name not in presets():
        raise RollcastError(
            f"There is no environment preset {name!r}. {suggest(name, presets())} "
            f"For any Gymnasium id, write environment.id={name}."
        )
    preset = presets()[name]
    yield from preset_layers(preset.get("extends"), agent)
    yield preset["common"]
    yield tuning_for(agent, preset.get("agents", {}))


def tuning_for(name: str, by_agent: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return an agent's tuned settings. A subclass gets its parent's, unless it sets its own."""
    if ":" not in name:
        return by_agent.get(name, {})
    agent = find_agent(name)
    if not (found := built_in_parent(agent)):
        return {}
    parent_name, parent = found
    tuning = by_agent.get(parent_name, {})
    own_fields = agent.Config.model_fields
    inherited = {
        key: value
        for key, value in tuning.get("agent", {}).items()
        if key in own_fields and own_fields[key].default == parent.Config.model_fields[key].default
    }
    return tuning | {"agent": inherited}
