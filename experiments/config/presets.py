"""Composes a configuration: defaults, then presets, then what the user typed."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import yaml

from rollcast.experiments.config.files import DEFAULT_AGENT, TUNED, expand
from rollcast.experiments.config.overrides import Settings, apply
from rollcast.experiments.config.schema import Config, validate
from rollcast.runtime.errors import RollcastError, suggest

_DEFAULT_ENVIRONMENT = "cartpole"


@cache
def presets() -> dict[str, dict[str, Any]]:
    """Each has `common` settings, those tuned for `agents`, and may extend another."""
    paths = sorted(TUNED.glob("*.yaml"))
    return {path.stem: yaml.safe_load(path.read_bytes()) for path in paths}


def preset_for(env_id: str) -> str | None:
    """Return the preset made for this id, or else the one for its narrowest family."""
    matches = []
    for name, preset in presets().items():
        if preset["common"].get("environment", {}).get("id") == env_id:
            return name
        matches += [(len(p), name) for p in preset.get("family", ()) if fnmatchcase(env_id, p)]
    return max(matches)[1] if matches else None


def make_config(settings: Settings, served: str | None = None) -> Config:
    """`served` is the name that env servers report. It only ever selects one of our presets."""
    settings = expand(settings)
    agent = _choice(settings, "agent") or str(settings.get("agent.name", DEFAULT_AGENT))
    preset = _choice(settings, "environment")
    env_id = settings.get("environment.id")
    if preset is None and (env_id or served):
        preset = preset_for(str(env_id or served))
    elif preset is None and not settings.get("environment.servers"):
        preset = _DEFAULT_ENVIRONMENT
    layers = [{"agent": {"name": agent}}, *_layers(preset, agent)]
    if executor := _choice(settings, "executor"):
        layers.append({"executor": {"type": executor}})
    if settings.get("environment.servers"):
        layers.append({"environment": {"count": None}})
    return validate(apply(layers, settings))


def _choice(settings: Settings, group: str) -> str | None:
    """Take out `group=NAME`."""
    return str(settings.pop(group)) if group in settings else None


def _layers(name: str | None, agent: str) -> Iterator[dict[str, Any]]:
    if name is not None:
        if name not in presets():
            raise RollcastError(
                f"There is no environment preset {name!r}. {suggest(name, presets())} "
                f"For any Gymnasium id, write environment.id={name}."
            )
        preset = presets()[name]
        yield from _layers(preset.get("extends"), agent)
        yield preset["common"]
        yield preset.get("agents", {}).get(agent, {})
