"""Finds an agent by name: a module of this package that defines one, or a user's own class."""

import importlib
import pkgutil
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollcast.agents.acting.policies import RecordedAgent
from rollcast.agents.common.interface import Agent, AgentConfig
from rollcast.proto.description import Description
from rollcast.proto.spaces import short_repr
from rollcast.runtime.errors import RollcastError, suggest
from rollcast.runtime.imports import load_object

_MODULES = {
    module.name: ".".join(["rollcast.agents", *folder, module.name])
    for folder in ([], ["offline"], ["planning"])
    for module in pkgutil.iter_modules([str(Path(__file__).parents[1].joinpath(*folder))])
    if not module.ispkg
}


def built_in_agents() -> dict[str, type[Agent]]:
    return {name: agent for name in sorted(_MODULES) if (agent := _agent_in(name))}


def find_agent(name: str) -> type[Agent]:
    if ":" in name:
        agent = load_object(name)
        if not _is_agent(agent):
            raise RollcastError(
                f"{name} is no agent. Subclass rollcast.agents.Agent, with a Config."
            )
        return agent
    if name in _MODULES and (agent := _agent_in(name)):
        return agent
    raise RollcastError(
        f"There is no agent {name!r}. {suggest(name, built_in_agents())} "
        "For your own, write agent=module:Class."
    )


def is_same_agent(first: str, second: str) -> bool:
    """Return whether two names refer to one agent, ignoring the module, which may have moved."""
    return first.rpartition(":")[2] == second.rpartition(":")[2]


def built_in_parent(agent: type[Agent]) -> tuple[str, type[Agent]] | None:
    """Return the name and class of the built-in agent that `agent` is or extends, if any."""
    for parent in agent.__mro__:
        name = parent.__module__.rpartition(".")[2]
        if _MODULES.get(name) == parent.__module__ and _is_agent(parent):
            return name, parent
    return None


def make_agent(settings: dict[str, Any], description: Description) -> Agent:
    """Build the agent that `settings` name. Raise if it cannot act in the action space."""
    agent_class = find_agent(settings["name"])
    if description.roles:
        from rollcast.agents.teams.agent import TeamsAgent  # most runs have no use for it

        return TeamsAgent(agent_class.Config(**settings), description, make_agent)
    space = description.action_space
    if not agent_class.handles(space):
        suitable = [name for name, other in built_in_agents().items() if other.handles(space)]
        fix = f"These agents can: {', '.join(suitable)}. Choose one with agent=NAME."
        if not suitable:
            fix = (
                "It is not supported by any agent. Convert it to Discrete, MultiDiscrete, "
                "MultiBinary, a Box of floats, or a Dict or Tuple of those, with a wrapper."
            )
        raise RollcastError(f"{settings['name']} cannot act in {short_repr(space)}. {fix}")
    return agent_class(agent_class.Config(**settings), description)


def make_recorded_agent(settings: dict[str, Any], description: Description) -> Agent:
    """Build a stand-in that acts from an agent's recording, and imports none of its code."""
    config = AgentConfig(**{k: x for k, x in settings.items() if k in AgentConfig.model_fields})
    if not description.roles:
        return RecordedAgent(config, description)
    from rollcast.agents.teams.agent import TeamsAgent

    return TeamsAgent(config, description, make_recorded_agent)


def user_modules(settings: dict[str, Any]) -> dict[str, str]:
    """Return the users' modules that making an agent from these settings would import, by key."""
    named = {key: str(settings.get(key)).rpartition(":")[0] for key in ("name", "network")}
    for team, frozen in (settings.get("frozen") or {}).items():
        named |= {f"{team}.{key}": module for key, module in user_modules(frozen["agent"]).items()}
    return {key: module for key, module in named.items() if module}


def with_trusted_code(settings: dict[str, Any], trusted: Sequence[str]) -> dict[str, Any]:
    """Replace the modules named in a rank's settings with the trusted ones, or raise.

    A file also matches by its name alone, because it may be in another folder on this machine.
    """
    by_name = {Path(module).name: module for module in trusted} | {m: m for m in trusted}
    settings = dict(settings)
    if teams := settings.get("frozen"):
        settings["frozen"] = {
            team: frozen | {"agent": with_trusted_code(frozen["agent"], trusted)}
            for team, frozen in teams.items()
        }
    for key, module in user_modules(settings | {"frozen": {}}).items():
        local_module = by_name.get(module) or by_name.get(Path(module).name)
        if not local_module:
            raise RollcastError(
                f"The run uses {settings[key]!r:.200}, and an actor imports nothing unasked. If "
                f"you trust it, pass --import {shlex.quote(module):.200}"
            )
        settings[key] = local_module + settings[key].removeprefix(module)
    return settings


def _is_agent(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Agent) and hasattr(value, "Config")


def _agent_in(name: str) -> type[Agent] | None:
    module = importlib.import_module(_MODULES[name])
    defined_here = (
        x for x in vars(module).values() if _is_agent(x) and x.__module__ == module.__name__
    )
    return next(defined_here, None)
