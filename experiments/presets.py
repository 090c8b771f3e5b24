"""Composes a configuration: defaults, then presets, then what the user typed."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from rollcast.accel.fpga.specs import AlgoSpec, read_algo_spec
from rollcast.agents.registry import find_agent
from rollcast.experiments.config import Config, validate
from rollcast.experiments.overrides import Settings, apply
from rollcast.runtime.errors import RollcastError, suggest

_DEFAULT_AGENT, _DEFAULT_ENVIRONMENT = "ppo", "cartpole"


@cache
def presets() -> dict[str, dict[str, Any]]:
    """Each has `common` settings, those tuned for `agents`, and may extend another."""
    paths = sorted((Path(__file__).parent / "tuned").glob("*.yaml"))
    return {path.stem: yaml.safe_load(path.read_bytes()) for path in paths}


def preset_for(env_id: str) -> str | None:
    """Return the preset made for this id, or else the one for its narrowest family."""
    matches = []
    for name, preset in presets().items():
        if preset["common"].get("environment", {}).get("id") == env_id:
            return name
        matches += [(len(p), name) for p in preset.get("family", ()) if fnmatchcase(env_id, p)]
    return max(matches)[1] if matches else None


def compose(settings: Settings, served: str | None = None) -> Config:
    """`served` is the name that env servers report. It only ever selects one of our presets."""
    settings = dict(settings)
    agent = _choice(settings, "agent") or str(settings.get("agent.name", _DEFAULT_AGENT))
    preset, env_id = _choice(settings, "environment"), settings.get("environment.id")
    if preset is None and (env_id or served):
        preset = preset_for(str(env_id or served))
    elif preset is None and not settings.get("environment.servers"):
        preset = _DEFAULT_ENVIRONMENT
    layers = [{"agent": {"name": agent}}, *_layers(preset, agent)]
    if executor := _choice(settings, "executor"):
        layers.append({"executor": {"type": executor}})
    if settings.get("environment.servers"):
        layers.append({"environment": {"count": None}})
    if settings.get("algo_spec"):
        layers.append(_sizes(read_algo_spec(str(settings["algo_spec"])), agent))
    return validate(apply(layers, settings))


def _sizes(spec: AlgoSpec, agent: str) -> dict[str, Any]:
    """K is the passes over a round or, with replay, the updates after one."""
    fields = find_agent(agent).Config.model_fields
    if "epochs" in fields:
        passes: dict[str, float] = {"epochs": spec.passes}
    elif "updates_per_step" in fields:
        passes = {"updates_per_step": spec.passes / (spec.envs * spec.unroll)}
    else:
        raise RollcastError(f"{agent} has no use for M and K. Leave algo_spec out.")
    return {
        "environment": {"count": spec.envs, "max_group_size": spec.envs},
        "agent": {"unroll": spec.unroll, "minibatch": spec.minibatch, **passes},
    }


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
