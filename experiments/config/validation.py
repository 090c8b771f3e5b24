"""Validates a configuration, and explains each mistake with its key and a likely fix."""

from typing import Any

from pydantic import ValidationError

from rollcast.agents.bases.registry import find_agent
from rollcast.experiments.config.limits import check_integers
from rollcast.experiments.config.schema import Config, section_of, walk_fields
from rollcast.experiments.zoo.names import rollcast_name
from rollcast.runtime.config import broken_rule
from rollcast.runtime.errors import RollcastError, nearest


def validate(data: dict[str, Any], agent_config: Any = None) -> Config:
    """Return the `Config` for nested data. By default, `agent.name` chooses the agent's class."""
    if not isinstance(data.get("agent"), dict):
        raise RollcastError("`agent` must be a section with a `name`, such as ppo.")
    agent_config = agent_config or find_agent(str(data["agent"].get("name"))).Config
    fields = dict([*walk_fields(Config), *walk_fields(agent_config, "agent.")])
    keys = [key for key, field in fields.items() if not section_of(field)]
    try:
        agent = agent_config.model_validate(data["agent"])
    except ValidationError as error:
        raise RollcastError(explain_mistakes(error, ("agent",), keys)) from None
    try:
        config = Config.model_validate(data | {"agent": agent})
    except ValidationError as error:
        raise RollcastError(explain_mistakes(error, (), keys)) from None
    check_integers(config.model_dump())
    return config


def explain_mistakes(error: ValidationError, section: tuple[str, ...], keys: list[str]) -> str:
    lines = []
    for problem in error.errors():
        key = ".".join(map(str, (*section, *problem["loc"])))
        value = problem["input"]
        if problem["type"] == "extra_forbidden":
            while isinstance(value, dict) and value:  # name the whole key that was typed
                name, value = next(iter(value.items()))
                key = f"{key}.{name}"
            lines.append(f"There is no key {key}. {_suggest_key(key, keys)}")
        elif problem["type"] == "model_type":
            inside = _siblings(f"{key}.", keys)
            lines.append(f"{key} is a section. Set one of {', '.join(inside)}.")
        else:
            lines.append(f"{key} is {value!r:.80}, but {broken_rule(problem)}.")
    return "\n".join(lines)


def _suggest_key(key: str, keys: list[str]) -> str:
    """Suggest what an unknown key meant: the same name elsewhere, or else a similar one."""
    section, _, name = key.rpartition(".")
    for part in key.split("."):
        if ours := rollcast_name(part, keys):
            return f"Stable-Baselines3's {part} is {ours} here."
    siblings = _siblings(key, keys) if section else list(Config.model_fields)
    by_name = {known.rpartition(".")[2]: known for known in siblings}
    elsewhere = [known for known in keys if known.rpartition(".")[2] == name]
    guesses = [
        nearest(key, elsewhere) or next(iter(elsewhere), None),
        by_name.get(nearest(name, by_name) or ""),
        None if section and siblings else nearest(key, keys),
    ]
    if match := next(filter(None, guesses), None):
        return f"Did you mean {match}?"
    return f"Choose from {', '.join(siblings or Config.model_fields)}."


def _siblings(key: str, keys: list[str]) -> list[str]:
    return [known for known in keys if known.rpartition(".")[0] == key.rpartition(".")[0]]
