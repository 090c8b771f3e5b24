"""Finds an agent by name: any module of this package that defines one."""

import importlib
import pkgutil
from pathlib import Path

from rollcast.agents.interface import Agent
from rollcast.runtime.errors import RollcastError, suggest

_MODULES = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]


def find_agent(name: str) -> type[Agent]:
    if name in _MODULES and (agent := _agent_in(name)):
        return agent
    raise RollcastError(f"There is no agent {name!r}. {suggest(name, filter(_agent_in, _MODULES))}")


def _agent_in(name: str) -> type[Agent] | None:
    module = importlib.import_module(f"rollcast.agents.{name}")
    for value in vars(module).values():
        defined_here = isinstance(value, type) and value.__module__ == module.__name__
        if defined_here and issubclass(value, Agent) and hasattr(value, "Config"):
            return value
    return None
