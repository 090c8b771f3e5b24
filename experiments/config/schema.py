"""A run's whole configuration, and plain words for what is wrong with one."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    ValidationError,
    field_validator,
)

from rollcast.agents.interface import AgentConfig
from rollcast.agents.registry import find_agent
from rollcast.deploy.layout import LayoutConfig
from rollcast.deploy.slurm import ExecutorConfig
from rollcast.envserver.config import EnvironmentConfig
from rollcast.learner.config import CheckpointConfig, TestingConfig, TrainingConfig
from rollcast.runtime.config import Section, Trait, broken_rule
from rollcast.runtime.errors import RollcastError, nearest


class Config(Section):
    seed: Annotated[NonNegativeInt, Trait.MAY_CHANGE_IN_TEST, Trait.NOT_COMPARED] = 0
    experiment: Annotated[str, Trait.NOT_COMPARED] = "default"
    outputs: Annotated[str, Trait.NOT_COMPARED] = "runs"
    num_replicas: Annotated[PositiveInt, Trait.NOT_COMPARED] = 1
    run_dir: Annotated[str | None, Trait.NOT_REPEATED, Trait.NOT_COMPARED] = None
    resume: Annotated[Literal["auto", True, False], Trait.NOT_REPEATED] = False
    init_from: str | None = None
    algo_spec: Annotated[str | None, Trait.NOT_REPEATED] = None
    """An FGYM `algo.in` or a PEARL JSON file, whose settings go under what is typed."""
    trace: Annotated[bool, Trait.MAY_CHANGE_ON_RESUME, Trait.NOT_COMPARED] = False
    environment: Annotated[EnvironmentConfig, Trait.HAS_PRESETS, Trait.MAY_CHANGE_IN_TEST] = (
        EnvironmentConfig()
    )
    agent: Annotated[SerializeAsAny[AgentConfig], Trait.HAS_PRESETS]
    layout: LayoutConfig = LayoutConfig()
    training: TrainingConfig = TrainingConfig()
    checkpoint: Annotated[CheckpointConfig, Trait.MAY_CHANGE_ON_RESUME, Trait.NOT_COMPARED] = (
        CheckpointConfig()
    )
    testing: Annotated[TestingConfig, Trait.MAY_CHANGE_IN_TEST, Trait.NOT_COMPARED] = (
        TestingConfig()
    )
    executor: Annotated[
        ExecutorConfig, Trait.HAS_PRESETS, Trait.MAY_CHANGE_ON_RESUME, Trait.NOT_COMPARED
    ] = ExecutorConfig()

    @field_validator("seed")
    @classmethod
    def _fits_the_wire(cls, seed: int) -> int:
        if seed >= 2**63:
            raise ValueError("input should be less than 2^63")
        return seed

    @field_validator("experiment")
    @classmethod
    def _is_a_folder_name(cls, name: str) -> str:
        if not re.fullmatch(r"[^/\0]+", name) or name in (".", ".."):
            raise ValueError("input should be one folder's name; `outputs` says where it goes")
        return name


def validate(data: dict[str, Any]) -> Config:
    if not isinstance(data.get("agent"), dict):
        raise RollcastError("`agent` must be a section with a `name`, such as ppo.")
    agent_config = find_agent(str(data["agent"].get("name"))).Config
    keys = list(dict.fromkeys([*_keys(Config), *_keys(agent_config, "agent.")]))
    try:
        agent = agent_config.model_validate(data["agent"])
    except ValidationError as error:
        raise RollcastError(_explain(error, ("agent",), keys)) from None
    try:
        return Config.model_validate(data | {"agent": agent})
    except ValidationError as error:
        raise RollcastError(_explain(error, (), keys)) from None


def _keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys(field.annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def _explain(error: ValidationError, section: tuple[str, ...], keys: list[str]) -> str:
    lines = []
    for problem in error.errors():
        key = ".".join(map(str, (*section, *problem["loc"])))
        value = problem["input"]
        if problem["type"] == "extra_forbidden":
            while isinstance(value, dict) and value:  # name the whole key that was typed
                name, value = next(iter(value.items()))
                key = f"{key}.{name}"
            lines.append(f"There is no key {key}. {_hint(key, keys)}")
        elif problem["type"] == "model_type":
            lines.append(f"{key} is a section. Set one of {', '.join(_beside(f'{key}.', keys))}.")
        else:
            lines.append(f"{key} is {value!r:.80}, but {broken_rule(problem)}.")
    return "\n".join(lines)


def _hint(key: str, keys: list[str]) -> str:
    section, _, name = key.rpartition(".")
    beside = _beside(key, keys) if section else list(Config.model_fields)
    siblings = {known.rpartition(".")[2]: known for known in beside}
    elsewhere = [known for known in keys if known.rpartition(".")[2] == name]
    guesses = [
        nearest(key, elsewhere) or next(iter(elsewhere), None),
        siblings.get(nearest(name, siblings) or ""),
        None if section and beside else nearest(key, keys),
    ]
    if match := next(filter(None, guesses), None):
        return f"Did you mean {match}?"
    return f"Choose from {', '.join(beside or Config.model_fields)}."


def _beside(key: str, keys: list[str]) -> list[str]:
    return [known for known in keys if known.rpartition(".")[0] == key.rpartition(".")[0]]
