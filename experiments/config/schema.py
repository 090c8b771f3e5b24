"""The top level of a run's configuration, and look-ups of its keys by their traits."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt, SerializeAsAny, field_validator
from pydantic.fields import FieldInfo

from rollcast.agents.common.interface import AgentConfig
from rollcast.agents.common.settings import NeuralConfig
from rollcast.deploy.layout import EnvPartition, LayoutConfig
from rollcast.deploy.slurm import ExecutorConfig
from rollcast.envserver.config import EnvironmentConfig
from rollcast.learner.config import CheckpointConfig, TestingConfig, TrainingConfig
from rollcast.runtime.config import CodeName, OneOrMore, Section, Trait


class Config(Section):
    seed: Annotated[NonNegativeInt, Trait.MAY_CHANGE_IN_TEST, Trait.NOT_COMPARED] = 0
    experiment: Annotated[str, Trait.NOT_COMPARED] = "default"
    outputs: Annotated[str, Trait.NOT_COMPARED] = "runs"
    num_replicas: Annotated[PositiveInt, Trait.NOT_COMPARED] = 1
    run_dir: Annotated[str | None, Trait.NOT_REPEATED, Trait.NOT_COMPARED] = None
    resume: Annotated[Literal["auto", True, False], Trait.NOT_REPEATED] = False
    init_from: str | None = None
    algo_spec: Annotated[str | None, Trait.NOT_REPEATED] = None
    """An FGYM `algo.in` or a PEARL JSON file of sizes. Overrides take precedence."""
    trace: Annotated[bool, Trait.MAY_CHANGE_ON_RESUME, Trait.NOT_COMPARED] = False
    callbacks: OneOrMore[CodeName] = []
    """Each callback's `file.py:Class` or `module:Class`, or a note that `train` had an object."""
    trackers: Annotated[
        OneOrMore[Literal["wandb", "mlflow"]], Trait.MAY_CHANGE_ON_RESUME, Trait.NOT_COMPARED
    ] = []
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
    def _fits_in_int64(cls, seed: int) -> int:
        if seed >= 2**63:
            raise ValueError("input should be less than 2^63")
        return seed

    @field_validator("experiment")
    @classmethod
    def _is_a_folder_name(cls, name: str) -> str:
        if not re.fullmatch(r"[^/\0]+", name) or name in (".", ".."):
            raise ValueError("input should be one folder's name; `outputs` says where it goes")
        return name

    @property
    def partition(self) -> EnvPartition:
        """How the environments are split into groups and ranks, once `with_sizes` has chosen."""
        count = self.environment.count
        group_size = self.environment.group_size
        if not (count and group_size and self.layout.ranks):
            raise RuntimeError("The run's sizes have not been chosen yet")
        return EnvPartition(count, group_size, self.layout.ranks)

    def actors_of(self, rank: int) -> range:
        """Return the numbers of the actors that a rank starts. They are unique in the run."""
        ranks = self.partition.ranks
        return range(rank, ranks * (self.layout.actors or 1), ranks)

    @property
    def code_names(self) -> list[str]:
        """The names of the environment, its wrappers, the agent and its network."""
        wrappers = [text.partition("(")[0].strip() for text in self.environment.wrappers]
        network = getattr(self.agent, "network", None)
        return list(filter(None, [self.environment.id, *wrappers, self.agent.name, network]))

    def environment_settings(self, mode: Literal["json", "python"]) -> dict[str, Any]:
        """Return the settings that define the environment, for test results and exports."""
        names = {key.removeprefix("environment.") for key in keys_with(Trait.DEFINES_ENVIRONMENT)}
        return self.environment.model_dump(mode=mode, include=names)


def section_of(field: FieldInfo) -> type[BaseModel] | None:
    """Return the class of a field that is a whole section, or None for a single setting."""
    kind = field.annotation
    return kind if isinstance(kind, type) and issubclass(kind, BaseModel) else None


def walk_fields(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the field of every section and setting, at any depth."""
    for name, field in model.model_fields.items():
        yield f"{prefix}{name}", field
        if section := section_of(field):
            yield from walk_fields(section, f"{prefix}{name}.")


FIELDS = dict([*walk_fields(Config), *walk_fields(NeuralConfig, "agent.")])
"""Every field by its dotted key. Of the `agent` section, it has what all built-in agents share."""
SECTIONS = tuple(name for name, field in Config.model_fields.items() if section_of(field))


@cache
def keys_with(trait: Trait) -> tuple[str, ...]:
    """Return the dotted keys of the settings and whole sections that have this trait."""
    return tuple(key for key, field in FIELDS.items() if trait in field.metadata)


def has_trait(key: str, trait: Trait) -> bool:
    """Return whether a dotted key has this trait, itself or from the section that holds it."""
    return any(f"{key}.".startswith(f"{marked}.") for marked in keys_with(trait))


def is_fixed_in_run(section: type, name: str) -> bool:
    """Return whether a field is fixed during a run, here or in a parent whose traits it dropped."""
    fields = (getattr(kind, "model_fields", {}).get(name) for kind in section.__mro__)
    return any(field and Trait.FIXED_IN_RUN in field.metadata for field in fields)
