"""The `training`, `testing` and `checkpoint` sections of the configuration."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from rollcast.agents.common.interface import MAX_SIMULATIONS
from rollcast.runtime.config import OneOrMore, Section, Trait

_DEFAULT_VALIDATION_STEPS = 100_000

_EpisodeCount = Annotated[PositiveInt, Field(le=10_000_000)]
Tasks = OneOrMore[int | str]
"""Names or patterns of the environment's task sets. If it has no sets, the tasks themselves."""


class EpisodesConfig(Section):
    """Which episodes to play when a policy is tested or validated."""

    episodes: _EpisodeCount = 100
    tasks: Tasks = []
    """The tasks to play, each `episodes_per_task` times. With any, `episodes` is ignored."""
    episodes_per_task: _EpisodeCount = 1
    max_tasks: PositiveInt | None = None
    """The most tasks to take from each task set."""
    stochastic: bool = False


class TestingConfig(EpisodesConfig):
    after_training: bool = False
    search: int = Field(default=0, ge=0, le=MAX_SIMULATIONS)
    """The number of tree search simulations before each action, or 0 for no search."""


class ValidationConfig(EpisodesConfig):
    episodes: _EpisodeCount = 10
    every_steps: PositiveInt | None = None
    """The steps between validations. None turns validation off, unless `tasks` is set."""
    servers: OneOrMore[str] = []
    """Env servers to validate on, if the environment cannot be made here. Not the training ones."""

    @property
    def interval(self) -> int | None:
        """The steps between validations, or None if there are none."""
        return self.every_steps or (_DEFAULT_VALIDATION_STEPS if self.tasks else None)


class TrainingConfig(Section):
    """The `training` section. A run stops at the first limit reached, and None turns one off."""

    steps: PositiveInt | None = 1_000_000
    episodes: PositiveInt | None = None
    seconds: PositiveFloat | None = None
    target_return: float | None = None
    """The mean return to stop at. Once 100 episodes reach it, a trial checks the final weights."""
    stretch_schedules: Annotated[bool, Trait.NOT_REPEATED, Trait.NOT_COMPARED] = False
    """Whether `agent.schedule_steps` was left out, and so follows `steps` on a resume."""
    tasks: Tasks = []
    validation: ValidationConfig = ValidationConfig()


class CheckpointConfig(Section):
    every_s: PositiveFloat | None = 300.0
    """The seconds between checkpoints. None saves only at the end."""
    keep: PositiveInt = 3
    replay: bool = True
    """Whether replay is saved with the newest checkpoint, and read back on a resume."""
